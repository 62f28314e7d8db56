# YOLOv7 for wheat heads: NAM and SAC in the backbone, and EVC after the first upsample.
nc: 1
depth_multiple: 1.0
width_multiple: 1.0
anchors:
  - [12, 16, 19, 36, 40, 28]
  - [36, 75, 76, 55, 72, 146]
  - [142, 110, 192, 243, 459, 401]

backbone:
  # Row 0: stem
  - [-1, 1, Conv, [32, 3, 1]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [64, 3, 1]]
  - [-1, 1, Conv, [128, 3, 2]]
  # Row 4: ELAN
  - [-1, 1, Conv, [64]]
  - [-2, 1, Conv, [64]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [[-1, -3, -5, -6], 1, Concat, []]
  - [-1, 1, CNAM, [256]]
  # Row 12: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [128]]
  - [-3, 1, Conv, [128]]
  - [-1, 1, SAConv2d, [128, 3, 2]]
  - [[-1, -3], 1, Concat, []]
  # Row 17: ELAN
  - [-1, 1, Conv, [128]]
  - [-2, 1, Conv, [128]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -3, -5, -6], 1, Concat, []]
  - [-1, 1, CNAM, [512]]
  # Row 25: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [256]]
  - [-3, 1, Conv, [256]]
  - [-1, 1, SAConv2d, [256, 3, 2]]
  - [[-1, -3], 1, Concat, []]
  # Row 30: ELAN
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [[-1, -3, -5, -6], 1, Concat, []]
  - [-1, 1, CNAM, [1024]]
  # Row 38: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [512]]
  - [-3, 1, Conv, [512]]
  - [-1, 1, SAConv2d, [512, 3, 2]]
  - [[-1, -3], 1, Concat, []]
  # Row 43: ELAN
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [[-1, -3, -5, -6], 1, Concat, []]
  - [-1, 1, CNAM, [1024]]

head:
  # Row 51: pooling pyramid
  - [-1, 1, SPPCSPC, [512]]
  - [-1, 1, NAM, [512]]
  # Row 53: up, joined with row 37
  - [-1, 1, Conv, [256]]
  - [-1, 1, nn.Upsample, [null, 2]]
  - [-1, 1, EVCBlock, [256]]
  - [37, 1, Conv, [256]]
  - [[-1, -2], 1, Concat, []]
  # Row 58: ELAN-W
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  # Row 66: up, joined with row 24
  - [-1, 1, Conv, [128]]
  - [-1, 1, nn.Upsample, [null, 2]]
  - [24, 1, Conv, [128]]
  - [[-1, -2], 1, Concat, []]
  # Row 70: ELAN-W
  - [-1, 1, Conv, [128]]
  - [-2, 1, Conv, [128]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [128]]
  # Row 78: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [128]]
  - [-3, 1, Conv, [128]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, -3, 65], 1, Concat, []]
  # Row 83: ELAN-W
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  # Row 91: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [256]]
  - [-3, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, -3, 52], 1, Concat, []]
  # Row 96: ELAN-W
  - [-1, 1, Conv, [512]]
  - [-2, 1, Conv, [512]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [512]]
  # Row 104: outputs
  - [77, 1, RepConv, [256]]
  - [90, 1, RepConv, [512]]
  - [103, 1, RepConv, [1024]]
  - [[104, 105, 106], 1, IDetect, [nc, anchors]]
