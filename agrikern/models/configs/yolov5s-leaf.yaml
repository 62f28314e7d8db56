# YOLOv5s for apple leaf disease: BoTNet's attention in the last stage, SimSPPF, and SIoU.
nc: 4
depth_multiple: 0.33
width_multiple: 0.5
box_loss: siou
anchors:
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]

backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 3, C3, [128]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 6, C3, [256]] # row 4, stride 8
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 9, C3, [512]] # row 6, stride 16
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 3, BoT3, [1024, 0.5, 1, 20, 20, relative]] # without the last argument, the forks' form
  - [-1, 1, SimSPPF, [1024]]

head:
  # Top-down
  - [-1, 1, Conv, [512]] # row 10
  - [-1, 1, nn.Upsample, [null, 2]]
  - [[-1, 6], 1, Concat, []]
  - [-1, 3, C3, [512, false]]
  - [-1, 1, Conv, [256]] # row 14
  - [-1, 1, nn.Upsample, [null, 2]]
  - [[-1, 4], 1, Concat, []]
  - [-1, 3, C3, [256, false]] # row 17
  # Bottom-up
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, 14], 1, Concat, []]
  - [-1, 3, C3, [512, false]] # row 20
  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, 10], 1, Concat, []]
  - [-1, 3, C3, [1024, false]] # row 23
  - [[17, 20, 23], 1, Detect, [nc, anchors]]
