format: jb-book
root: index
parts:
  - caption: The paper, re-run
    chapters:
      - file: 01_generation
      - file: 02_energy
      - file: 03_states
      - file: 04_profiles
      - file: 05_detection
      - file: 06_ablations
  - caption: Beyond the paper
    chapters:
      - file: 07_rivals
      - file: 08_steps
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
      - file: chapter_names
      - file: energies
      - file: runs
      - file: choices
      - file: speed
      - file: architecture
      - file: status
      - file: references
