optimizer:
  lr: 1.0e-2
data:
  sequence_length: 16
training:
  steps: 1
  output_dir: run
