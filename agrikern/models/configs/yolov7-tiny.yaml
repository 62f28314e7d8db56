# YOLOv7-tiny, in its training form.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0
activation: nn.LeakyReLU(0.1)
anchors:
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]

backbone:
  # Row 0: stem
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [64, 3, 2]]
  # Row 2: ELAN
  - [-1, 1, Conv, [32]]
  - [-2, 1, Conv, [32]]
  - [-1, 1, Conv, [32, 3]]
  - [-1, 1, Conv, [32, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [64]]
  - [-1, 1, MP, []]
  # Row 9: ELAN
  - [-1, 1, Conv, [64]]
  - [-2, 1, Conv, [64]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [128]]
  - [-1, 1, MP, []]
  # Row 16: ELAN
  - [-1, 1, Conv, [128]]
  - [-2, 1, Conv, [128]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  - [-1, 1, MP, []]
  # Row 23: ELAN
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [512]]

head:
  # Row 29: pooling pyramid
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, SP, [5]]
  - [-2, 1, SP, [9]]
  - [-3, 1, SP, [13]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  - [[-1, -7], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  # Row 38: up, joined with row 21
  - [-1, 1, Conv, [128]]
  - [-1, 1, nn.Upsample, [null, 2]]
  - [21, 1, Conv, [128]]
  - [[-1, -2], 1, Concat, []]
  # Row 42: ELAN
  - [-1, 1, Conv, [64]]
  - [-2, 1, Conv, [64]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [128]]
  # Row 48: up, joined with row 14
  - [-1, 1, Conv, [64]]
  - [-1, 1, nn.Upsample, [null, 2]]
  - [14, 1, Conv, [64]]
  - [[-1, -2], 1, Concat, []]
  # Row 52: ELAN
  - [-1, 1, Conv, [32]]
  - [-2, 1, Conv, [32]]
  - [-1, 1, Conv, [32, 3]]
  - [-1, 1, Conv, [32, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [64]]
  # Row 58: down, joined with row 47
  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, 47], 1, Concat, []]
  # Row 60: ELAN
  - [-1, 1, Conv, [64]]
  - [-2, 1, Conv, [64]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [128]]
  # Row 66: down, joined with row 37
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, 37], 1, Concat, []]
  # Row 68: ELAN
  - [-1, 1, Conv, [128]]
  - [-2, 1, Conv, [128]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -2, -3, -4], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  # Row 74: outputs
  - [57, 1, Conv, [128, 3]]
  - [65, 1, Conv, [256, 3]]
  - [73, 1, Conv, [512, 3]]
  - [[74, 75, 76], 1, IDetect, [nc, anchors]]
