site_name: mmsparse
site_description: Fast sparse 3D operators for PyTorch, and a small toolkit for LiDAR models
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder
hooks: [tools/root_pages.py]
watch: [README.md, mmsparse]

theme:
  name: material
  font: false  # it would come from another host
  features: [content.code.copy, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the sources, and import nothing
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
              warn_unknown_params: false  # one entry may cover several; a test checks the names
            docstring_section_style: list
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            show_symbol_type_heading: true

validation:  # --strict makes each warning an error
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Start:
      - index.md
      - install.md
      - glossary.md
      - limits.md
      - changelog.md
      - Licence: license.md
  - Your own clouds:
      - own_data.md
      - airborne.md
      - loop.md
      - recordings.md
      - tracking.md
      - predicting.md
      - labelling_tools.md
      - formats.md
      - labelled_copies.md
      - viewing.md
  - Models:
      - zoo.md
      - training.md
      - configs.md
      - fine_tuning.md
      - data.md
      - detectors.md
      - segmentors.md
      - point_models.md
      - point_transformer_v3.md
      - extending.md
  - Deploying:
      - deployment.md
      - ros2.md
  - Layers and ops:
      - layers.md
      - convolution.md
      - global_layers.md
      - cuda_graphs.md
      - voxels_and_boxes.md
      - neighbour_search.md
      - grouping.md
      - attention.md
      - row_ops.md
      - spline.md
  - Switching:
      - migrating.md
      - projects.md
      - performance.md
  - Reference:
      - reference/mmsparse.md
      - reference/ops.md
      - reference/sparse.md
      - reference/nn.md
      - reference/graphs.md
      - reference/structures.md
      - reference/models.md
      - reference/datasets.md
      - reference/transforms.md
      - reference/evaluation.md
      - reference/engine.md
      - reference/checkpoints.md
      - reference/inference.md
      - reference/export.md
      - reference/tracking.md
      - reference/io.md
      - reference/visualization.md
  - Contributing:
      - architecture.md
      - adding_an_op.md
