// A view of a strided fp32 matrix, for the products of the attention kernels.
#pragma once

#include "conv.h"

namespace agrikern {

struct Matrix {
  float* data;
  Index rows, columns, row_stride, column_stride = 1;

  float* operator[](Index row) const { return data + row * row_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  // As the right operand of a product, for pack_panel.
  Filter as_filter() const {
    return {data, columns, rows, 1, 1, column_stride, row_stride, 1, 1, false};
  }
};

}  // namespace agrikern
