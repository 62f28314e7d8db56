# YOLOv7, in its training form.
nc: 80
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
  - [-1, 1, Conv, [256]]
  # Row 12: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [128]]
  - [-3, 1, Conv, [128]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, -3], 1, Concat, []]
  # Row 17: ELAN
  - [-1, 1, Conv, [128]]
  - [-2, 1, Conv, [128]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -3, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [512]]
  # Row 25: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [256]]
  - [-3, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, -3], 1, Concat, []]
  # Row 30: ELAN
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [[-1, -3, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [1024]]
  # Row 38: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [512]]
  - [-3, 1, Conv, [512]]
  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, -3], 1, Concat, []]
  # Row 43: ELAN
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [[-1, -3, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [1024]]

head:
  # Row 51: pooling pyramid
  - [-1, 1, SPPCSPC, [512]]
  # Row 52: up, joined with row 37
  - [-1, 1, Conv, [256]]
  - [-1, 1, nn.Upsample, [null, 2]]
  - [37, 1, Conv, [256]]
  - [[-1, -2], 1, Concat, []]
  # Row 56: ELAN-W
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  # Row 64: up, joined with row 24
  - [-1, 1, Conv, [128]]
  - [-1, 1, nn.Upsample, [null, 2]]
  - [24, 1, Conv, [128]]
  - [[-1, -2], 1, Concat, []]
  # Row 68: ELAN-W
  - [-1, 1, Conv, [128]]
  - [-2, 1, Conv, [128]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [-1, 1, Conv, [64, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [128]]
  # Row 76: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [128]]
  - [-3, 1, Conv, [128]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, -3, 63], 1, Concat, []]
  # Row 81: ELAN-W
  - [-1, 1, Conv, [256]]
  - [-2, 1, Conv, [256]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [-1, 1, Conv, [128, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [256]]
  # Row 89: down, by a pool beside a strided conv
  - [-1, 1, MP, []]
  - [-1, 1, Conv, [256]]
  - [-3, 1, Conv, [256]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, -3, 51], 1, Concat, []]
  # Row 94: ELAN-W
  - [-1, 1, Conv, [512]]
  - [-2, 1, Conv, [512]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [256, 3]]
  - [[-1, -2, -3, -4, -5, -6], 1, Concat, []]
  - [-1, 1, Conv, [512]]
  # Row 102: outputs
  - [75, 1, RepConv, [256]]
  - [88, 1, RepConv, [512]]
  - [101, 1, RepConv, [1024]]
  - [[102, 103, 104], 1, IDetect, [nc, anchors]]
