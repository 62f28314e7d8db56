# YOLOv5s for field obstacles: Ghost blocks throughout, CBAM after the backbone, and BiFPN's weighted
# concatenations in the neck.
nc: 2
depth_multiple: 0.33
width_multiple: 0.5
anchors:
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]

backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]
  - [-1, 1, GhostConv, [128, 3, 2]]
  - [-1, 3, C3Ghost, [128]]
  - [-1, 1, GhostConv, [256, 3, 2]]
  - [-1, 6, C3Ghost, [256]] # row 4, stride 8
  - [-1, 1, GhostConv, [512, 3, 2]]
  - [-1, 9, C3Ghost, [512]] # row 6, stride 16
  - [-1, 1, GhostConv, [1024, 3, 2]]
  - [-1, 3, C3Ghost, [1024]]
  - [-1, 1, SPPF, [1024]]
  - [-1, 1, CBAM, [1024]] # row 10

head:
  # Top-down
  - [-1, 1, GhostConv, [512]] # row 11
  - [-1, 1, nn.Upsample, [null, 2]]
  - [[-1, 6], 1, BiFPN_Concat2, []]
  - [-1, 3, C3Ghost, [512]]
  - [-1, 1, GhostConv, [256]] # row 15
  - [-1, 1, nn.Upsample, [null, 2]]
  - [[-1, 4], 1, BiFPN_Concat2, []]
  - [-1, 3, C3Ghost, [256]] # row 18
  # Bottom-up, with a skip from the backbone at each level
  - [-1, 1, GhostConv, [256, 3, 2]]
  - [[-1, 15, 6], 1, BiFPN_Concat3, []]
  - [-1, 3, C3Ghost, [512]] # row 21
  - [-1, 1, GhostConv, [512, 3, 2]]
  - [[-1, 11, 10], 1, BiFPN_Concat3, []]
  - [-1, 3, C3Ghost, [1024]] # row 24
  - [[18, 21, 24], 1, Detect, [nc, anchors]]
