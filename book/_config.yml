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
    sare_site: _ext
  config:
    nb_render_markdown_format: myst
    nb_output_stderr: remove
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
    myst_heading_anchors: 3
    templates_path: [_templates]
    html_use_index: false
    html_context:
      default_mode: auto
    html_theme_options:
      navbar_persistent: []
      home_page_in_toc: true
      show_toc_level: 1
      use_download_button: false
      use_fullscreen_button: false
      article_header_end: [book-links.html, article-header-buttons.html]
      pygments_light_style: github-light-high-contrast
      pygments_dark_style: github-dark-high-contrast
