// Runs a sparse model that `mmsparse export` wrote, with ONNX Runtime and nothing of Python.
//
//   predict [--cuda] libmmsparse_ort.so model.onnx scan.bin...
//
// A scan is rows of float32 in the model's columns, as KITTI's are. Each box is a line of label,
// score, x, y, z, length, width, height, yaw and any velocity. A segmentor has a label a line.
#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <string>
#include <vector>

using Results = std::map<std::string, Ort::Value>;

std::vector<float> read_scan(const std::string& path, int64_t columns) {
  const auto bytes = std::filesystem::file_size(path);
  if (bytes % (columns * sizeof(float)))
    throw std::runtime_error(path + " is not rows of " + std::to_string(columns) + " float32");
  std::vector<float> values(bytes / sizeof(float));
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(values.data()), bytes))
    throw std::runtime_error(path + " cannot be read");
  return values;
}

Results predict(Ort::Session& session, const std::string& path) {
  auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::vector<float> values = read_scan(path, shape.at(1));
  shape[0] = values.size() / shape[1];
  const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto points = Ort::Value::CreateTensor(host, values.data(), values.size(), shape.data(), 2);

  Ort::AllocatorWithDefaultOptions allocator;
  Ort::IoBinding binding(session);
  binding.BindInput("points", points);
  for (size_t i = 0; i < session.GetOutputCount(); ++i)
    binding.BindOutput(session.GetOutputNameAllocated(i, allocator).get(), host);
  session.Run(Ort::RunOptions(), binding);

  Results results;
  auto outputs = binding.GetOutputValues();
  for (const std::string& name : binding.GetOutputNames())
    results.emplace(name, std::move(outputs[results.size()]));
  return results;
}

void print(const std::string& path, const Results& results) {
  const Ort::Value& labels = results.at("labels");
  const size_t count = labels.GetTensorTypeAndShapeInfo().GetElementCount();
  std::cout << "# " << path << ": " << count << (results.count("boxes") ? " boxes\n" : " points\n");
  for (size_t row = 0; row < count; ++row) {
    std::cout << labels.GetTensorData<int64_t>()[row];
    for (const auto& [name, width] : {std::pair{"scores", 1}, {"boxes", 7}, {"velocities", 2}})
      for (int i = 0; results.count(name) && i < width; ++i)
        std::cout << ' ' << results.at(name).GetTensorData<float>()[row * width + i];
    std::cout << '\n';
  }
}

int main(int argc, char** argv) try {
  const bool cuda = argc > 1 && argv[1] == std::string("--cuda");
  const std::vector<std::string> paths(argv + 1 + cuda, argv + argc);
  if (paths.size() < 3) {
    std::cerr << "usage: predict [--cuda] libmmsparse_ort.so model.onnx scan.bin...\n";
    return 2;
  }

  Ort::Env env;
  Ort::SessionOptions options;
  // Given a bare name, the loader would not look in the current folder.
  options.RegisterCustomOpsLibrary(std::filesystem::absolute(paths[0]).c_str());
  if (cuda) {
    OrtCUDAProviderOptions provider;
    provider.cudnn_conv_algo_search = OrtCudnnConvAlgoSearchHeuristic;
    options.AppendExecutionProvider_CUDA(provider);
  }
  Ort::Session session(env, paths[1].c_str(), options);

  // JSON with the names of the classes and columns, and any `steps` that the scans need first.
  Ort::AllocatorWithDefaultOptions allocator;
  const auto about =
      session.GetModelMetadata().LookupCustomMetadataMapAllocated("mmsparse.json", allocator);
  if (!about) throw std::runtime_error(paths[1] + " was not written by mmsparse export");
  const std::string json = about.get();
  std::cerr << json << '\n';
  if (json.find("\"max_in_group\":") != std::string::npos)
    throw std::runtime_error(paths[1] + " is standard ONNX, which leaves NMS to the caller");
  if (json.find("\"steps\": []") == std::string::npos)
    throw std::runtime_error(paths[1] + " needs the steps above: add them to this program");

  for (size_t i = 2; i < paths.size(); ++i) print(paths[i], predict(session, paths[i]));
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
