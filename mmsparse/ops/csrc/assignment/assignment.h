// The pairing of rows with columns that costs least, by shortest augmenting paths.
#pragma once

#include "boxes/box.h"
#include "common/context.h"

namespace mmsparse {

// The smaller side of a matrix seeks, and the larger one has the places.
struct AssignmentPlace {
  double price, distance;
  int holder;   // a seeker, or -1
  int reacher;  // the seeker from which the shortest path comes
  bool visited;
};
struct AssignmentSeeker {
  double price;
  int place;
};

// The place that a search visits next. A free one ends the search, so it wins a tie.
struct NearestPlace {
  double distance;
  int held, place;  // a place of -1 is none

  MMS_INLINE NearestPlace nearer(const NearestPlace& other) const {
    if (place < 0 || other.place < 0) return place < 0 ? other : *this;
    if (distance != other.distance) return distance < other.distance ? *this : other;
    if (held != other.held) return held ? other : *this;
    return place < other.place ? *this : other;
  }
};

struct AssignmentJob {
  Reals costs;        // (samples, rows, columns)
  const int* counts;  // optional, (samples,): the columns in use
  int samples, rows, columns;
  int64_t* out;               // (samples, rows)
  AssignmentPlace* places;    // scratch, (samples, the larger side)
  AssignmentSeeker* seekers;  // scratch, (samples, the smaller side)

  // A team is a thread or a warp. Its members share out the places, and all take the same turns.
  // Each turn visits another place, so no values can keep a search from ending.
  template <class Team>
  MMS_INLINE void solve(int64_t sample, const Team& team) const {
    const int used = Rows{columns, counts ? counts + sample : nullptr}.live();
    const bool rows_seek = rows <= used;
    const int seeker_count = lesser(rows, used), place_count = greater(rows, used);
    AssignmentPlace* place = places + sample * greater(rows, columns);
    AssignmentSeeker* seeker = seekers + sample * lesser(rows, columns);
    const auto stated_cost = [&](int64_t from, int64_t to) {
      return costs[(sample * rows + (rows_seek ? from : to)) * columns + (rows_seek ? to : from)];
    };

    double largest = 0;
    for (int to = team.member; to < place_count; to += team.size) {
      place[to] = {0, 0, -1, -1, false};
      for (int from = 0; from < seeker_count; ++from)
        if (const double size = fabs(stated_cost(from, to)); size < HUGE_VAL)
          largest = greater(largest, size);
    }
    // One pair whose cost is not finite outweighs any choice among the others.
    const double penalty = 2 * team.greatest(largest) * seeker_count + 1;

    for (int start = 0; start < seeker_count; ++start) {
      if (team.member == 0) seeker[start] = {0, -1};
      team.sync();
      NearestPlace next{0, 1, -1};
      for (int from = start; next.held; from = place[next.place].holder) {
        const double so_far = next.distance - seeker[from].price;
        next.place = -1;
        for (int to = team.member; to < place_count; to += team.size) {
          AssignmentPlace& own = place[to];
          if (own.visited) continue;
          const double cost = stated_cost(from, to);
          const double distance = so_far + (fabs(cost) < HUGE_VAL ? cost : penalty) - own.price;
          if (from == start || distance < own.distance)  // an overflow must not leave a NaN
            own.distance = distance == distance ? distance : HUGE_VAL, own.reacher = from;
          next = next.nearer({own.distance, own.holder >= 0, to});
        }
        next = team.nearest(next);
        if (next.place % team.size == team.member) place[next.place].visited = true;
      }
      team.sync();

      for (int to = team.member; to < place_count; to += team.size) {
        AssignmentPlace& own = place[to];
        if (!own.visited) continue;
        own.visited = false;
        own.price -= next.distance - own.distance;
        if (own.holder >= 0) seeker[own.holder].price += next.distance - own.distance;
      }
      team.sync();
      if (team.member == 0) {
        seeker[start].price += next.distance;
        for (int to = next.place; to >= 0;) {
          const int from = place[to].holder = place[to].reacher, given_up = seeker[from].place;
          seeker[from].place = to;
          to = given_up;
        }
      }
    }
    team.sync();
    for (int row = team.member; row < rows; row += team.size)
      out[sample * rows + row] = rows_seek ? seeker[row].place : place[row].holder;
  }
};

MMS_LAUNCHERS(void linear_assignment(const Context&, const AssignmentJob& job);)

void linear_assignment(const Tensor& costs, const Tensor& counts, const Tensor& out);

template <class Module>
void bind_assignment(Module& module) {
  module.def("linear_assignment", &linear_assignment);
}

}  // namespace mmsparse
