title: How Hard Does It Think?
author: the companion book's contributors
copyright: "2027"
only_build_toc_files: true
execute:
  execute_notebooks: "off" # papermill has run them
parse:
  myst_enable_extensions: [dollarmath]
html:
  favicon: _static/favicon.svg
sphinx:
  extra_extensions: [sphinx-mathjax-offline]
  local_extensions:
    no_thebe: _ext
  config:
    nb_render_markdown_format: myst
    nb_output_stderr: remove
    nb_code_prompt_show: "code"
    nb_code_prompt_hide: "hide the code"
    myst_heading_anchors: 3
    html_context:
      default_mode: light
    html_theme_options:
      navbar_persistent: []
      show_toc_level: 1
      use_download_button: true
