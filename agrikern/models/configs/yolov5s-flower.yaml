# YOLOv5s for kiwifruit flowers: HorBlocks in the last stage, and criss-cross attention before the head.
nc: 3
depth_multiple: 0.33
width_multiple: 0.5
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
  - [-1, 3, C3HB, [1024]]
  - [-1, 1, SPPF, [1024]]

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
  - [-1, 1, CrissCrossAttention, [1024]]
  - [[17, 20, 24], 1, Detect, [nc, anchors]]
