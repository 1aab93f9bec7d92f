format: jb-book
root: index
parts:
  - chapters:
      - file: explorer
      - file: get_started
      - file: glossary
  - caption: The paper, re-run
    chapters:
      - { file: 01_generation, title: 1 Traces }
      - { file: 02_energy, title: 2 Energy }
      - { file: 03_states, title: 3 Reasoning states }
      - { file: 04_profiles, title: 4 Energy profiles }
      - { file: 05_detection, title: 5 Detection }
      - { file: 06_ablations, title: 6 Ablations }
  - caption: Beyond the paper
    chapters:
      - { file: 07_rivals, title: 7 Rivals }
      - { file: 08_steps, title: 8 Wrong steps }
      - { file: 09_anatomy, title: 9 Anatomy }
      - { file: 10_thinking, title: 10 Thinking }
  - caption: Manual
    chapters:
      - file: running
      - file: datasets
      - file: scoring
      - file: detector
      - file: notebooks
      - file: clusters
      - file: publishing
      - file: python
  - caption: Reference
    chapters:
      - file: chapter_names
      - file: energies
      - file: runs
      - file: choices
      - file: speed
      - file: architecture
      - file: status
      - file: references
