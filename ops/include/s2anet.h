// The C ABI that both the CPU library and the CUDA library implement. s2anet/ops/library.py
// declares it for ctypes.
//
// Arrays are contiguous. The caller has checked shapes and dtypes; the kernels accept any values
// and any count >= 0. A box is (cx, cy, w, h, theta), as s2anet/structures/boxes.py defines it. A
// kernel returns null on success, or else an error message.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define S2ANET_API extern "C" __declspec(dllexport)
#else
#define S2ANET_API extern "C" __attribute__((visibility("default")))
#endif

enum { S2ANET_ABI_VERSION = 9 };
enum { S2ANET_FLOAT32, S2ANET_FLOAT64, S2ANET_FLOAT16, S2ANET_BFLOAT16 };
enum { S2ANET_BASELINE, S2ANET_AVX2, S2ANET_AVX512 };

typedef const char* s2anet_error;

typedef struct {
  // The dtype of every floating-point array. The CUDA sampling kernels also accept the 16-bit types
  // for features, columns and grad_columns; their other arrays are then float32.
  int32_t dtype;
  int32_t device;  // CUDA only, as are the next two
  void* stream;
  void* workspace;  // for the box kernels: s2anet_get_workspace_bytes, aligned to 16
} s2anet_call;

// One chunk of output positions ("rows"), which are indexed across the batch.
//   features  (image_count, height, width, groups * group_channels)
//   points    (row_count, tap_count, groups, 2): x, y, with cell (i, j) at x = j, y = i
//   mask      (row_count, tap_count, groups), or null
//   columns   (row_count, tap_count, groups * group_channels)
typedef struct {
  int64_t height, width, groups, group_channels, tap_count;
  int64_t rows_per_image, first_row, row_count;
} s2anet_sampling;

// A batch of square images, each a grid of cells. s2anet/ops/patches.py describes the arrays.
typedef struct {
  int64_t image_count, image_size, grid_size, pool_bytes;
  const uint8_t* pool;
  const int64_t* tiles;
  const float *affines, *colors;
} s2anet_patches;

// Keeps its name in every version, so that the loader can reject an outdated library.
S2ANET_API int32_t s2anet_abi_version(void);

// Returns the workspace size for a call on `box_count` boxes in total.
S2ANET_API int64_t s2anet_get_workspace_bytes(int64_t box_count);

// CPU only: sets the thread pool (torch's exported `torch_parallel_for`, or null for one thread)
// and the instruction set.
typedef int32_t (*s2anet_parallel_for)(int64_t begin, int64_t end, int64_t grain,
                                       void (*body)(int64_t, int64_t, void*), void* context);
S2ANET_API void s2anet_configure(s2anet_parallel_for pool, int32_t instruction_set);

// CUDA only: checks that the driver and `device` can run the library.
S2ANET_API s2anet_error s2anet_probe(int32_t device);

// Samples `features` bilinearly at `points`. A neighbor outside the feature map counts as zero.
S2ANET_API s2anet_error s2anet_gather(const s2anet_call* call, const s2anet_sampling* shape,
                                      const void* features, const void* points, const void* mask,
                                      void* columns);

// The transpose of s2anet_gather: accumulates into grad_features. On CUDA the summation order is
// nondeterministic.
S2ANET_API s2anet_error s2anet_scatter(const s2anet_call* call, const s2anet_sampling* shape,
                                       const void* grad_columns, const void* points,
                                       const void* mask, void* grad_features);

// The gradients of s2anet_gather with respect to the points and the mask. grad_mask is written even
// if `mask` is null.
S2ANET_API s2anet_error s2anet_gather_backward_points(const s2anet_call* call,
                                                      const s2anet_sampling* shape,
                                                      const void* features, const void* points,
                                                      const void* mask, const void* grad_columns,
                                                      void* grad_points, void* grad_mask);

// Writes the sampling points of AlignConv, of shape (count, rows * columns, 2).
S2ANET_API s2anet_error s2anet_tap_points(const s2anet_call* call, const void* boxes, int64_t count,
                                          int32_t rows, int32_t columns, double stride,
                                          void* points);

// CUDA only, as is the next: builds the inverse index from cells to samples. It has one linked list
// for each tap and each quad (2x2 adjacent cells), terminated by -1. `shape` covers the entire
// batch, with one group and fewer than 2^31 samples.
//   heads         (image_count, height + 1, width + 1, tap_count): each list's first sample
//   next_samples  (row_count, tap_count): each sample's successor
// With `sorted`, every list is in ascending order, and the workspace must be as large as both
// arrays.
S2ANET_API s2anet_error s2anet_build_inverse_index(const s2anet_call* call,
                                                   const s2anet_sampling* shape, const void* points,
                                                   int32_t sorted, int32_t* heads,
                                                   int32_t* next_samples);

// The transpose of sampling, without atomics. For each cell and tap, sums the `vectors` of the rows
// that sample the cell, each multiplied by its bilinear weight. Cells are indexed across the batch.
//   vectors  (row_count, group_channels)
//   sums     (cell_count, tap_count, group_channels)
S2ANET_API s2anet_error s2anet_gather_transposed(const s2anet_call* call,
                                                 const s2anet_sampling* shape, const void* vectors,
                                                 const void* points, const void* mask,
                                                 const int32_t* heads, const int32_t* next_samples,
                                                 int64_t first_cell, int64_t cell_count,
                                                 void* sums);

// CPU only and float32 only, as are the next five: multiplies the columns of s2anet_gather by the
// filter matrix, which is packed in zero-padded panels of 16 columns.
//   filters  (ceil(out_channels / 16), tap_count * groups * group_channels, 16)
//   result   (row_count, out_channels)
S2ANET_API s2anet_error s2anet_sampled_conv(const s2anet_call* call, const s2anet_sampling* shape,
                                            const float* features, const float* points,
                                            const float* mask, const float* filters,
                                            int64_t out_channels, float* result);

// Writes the gradient of the features, and accumulates that of the filters into `partition_count`
// partial sums. `shape` covers entire images, with one group and fewer than 2^31 samples. The
// channels and out_channels are multiples of 16, and tap_count * out_channels is a multiple of 12.
//   grad     (row_count, out_channels)
//   filters  (tap_count * out_channels, channels), packed in panels
//   sums     (partition_count, tap_count * out_channels, channels), or null
S2ANET_API s2anet_error s2anet_sampled_conv_backward(
    const s2anet_call* call, const s2anet_sampling* shape, const float* features,
    const float* points, const float* mask, const float* grad, const float* filters,
    int64_t out_channels, int64_t partition_count, float* grad_features, float* sums);

// Winograd F(4x4, 3x3) convolution of (image_count, height, width, channels) features, with bias
// and optional ReLU. It writes only the 4x4 output blocks listed in `blocks`, which are indexed in
// row-major order across the batch. `filters` has panels for each of the 36 transform points.
S2ANET_API s2anet_error s2anet_winograd_conv(const s2anet_call* call, const float* features,
                                             int64_t height, int64_t width, int64_t channels,
                                             const int64_t* blocks, int64_t count,
                                             const float* filters, const float* bias,
                                             int64_t out_channels, int32_t relu,
                                             int32_t thread_count, float* result);

// For the filter gradient: transforms each block's zero-padded 6x6 input patch into (36, count,
// channels) spectra.
S2ANET_API s2anet_error s2anet_winograd_transform_input(const s2anet_call* call,
                                                        const float* features, int64_t height,
                                                        int64_t width, int64_t channels,
                                                        const int64_t* blocks, int64_t count,
                                                        float* spectra);

// For the filter gradient: transforms the output gradient, passed as `features`, into the gradient
// of the output spectra.
S2ANET_API s2anet_error s2anet_winograd_transform_grad(const s2anet_call* call,
                                                       const float* features, int64_t height,
                                                       int64_t width, int64_t channels,
                                                       const int64_t* blocks, int64_t count,
                                                       float* spectra);

// ReLU and 3x3 max pooling with stride 2 and padding 1, over a band of rows of one channels-last
// image. `previous_row` is the row above the band, or null.
S2ANET_API s2anet_error s2anet_relu_max_pool(const s2anet_call* call, const float* features,
                                             int64_t height, int64_t width, int64_t channels,
                                             const float* previous_row, float* result);

// Intersection over union or, with `over_first`, over the area of the box from `a`.
S2ANET_API s2anet_error s2anet_overlap_matrix(const s2anet_call* call, const void* a,
                                              int64_t count_a, const void* b, int64_t count_b,
                                              int32_t over_first, void* overlaps);
S2ANET_API s2anet_error s2anet_overlap_pairs(const s2anet_call* call, const void* a, const void* b,
                                             int64_t count, int32_t over_first, void* overlaps);

// The gradients of each pair's overlap with respect to both boxes, multiplied by `grad`.
S2ANET_API s2anet_error s2anet_overlap_pairs_backward(const s2anet_call* call, const void* a,
                                                      const void* b, int64_t count,
                                                      int32_t over_first, const void* grad,
                                                      void* grad_a, void* grad_b);

// Max-IoU matching. Each image has `anchor_count` anchors and `object_count` objects. For each
// anchor it writes the following, with -1 for no object:
//   best_iou           the highest IoU with any object
//   best_object        the first object with that IoU
//   low_quality_match  the last object whose highest IoU it reaches, to a factor of 1 - tolerance
// CUDA ranks float32 boxes in float32, so it may choose either of two pairs that differ by
// rounding.
S2ANET_API s2anet_error s2anet_match(const s2anet_call* call, int64_t image_count,
                                     const void* anchors, int64_t anchor_count, const void* objects,
                                     int64_t object_count, double tolerance, void* best_iou,
                                     int64_t* best_object, int64_t* low_quality_match);

// For each image, point and class, finds the first box of that class that contains it, or -1.
//   points   (point_count, 2)
//   boxes    (image_count, box_count, 5), with box_count < 2^31
//   labels   (image_count, box_count); a label outside [0, class_count) skips the box
//   indices  (image_count, point_count, class_count)
S2ANET_API s2anet_error s2anet_find_enclosing_boxes(const s2anet_call* call, int64_t image_count,
                                                    const void* points, int64_t point_count,
                                                    const void* boxes, const int64_t* labels,
                                                    int64_t box_count, int64_t class_count,
                                                    int32_t* indices);

// Writes (image_count, image_size, image_size, 3) pixels. The call's dtype is float32.
S2ANET_API s2anet_error s2anet_warp_patches(const s2anet_call* call, const s2anet_patches* patches,
                                            uint8_t* images);

// Greedy suppression at IoU > threshold. The boxes are sorted by label, then by descending score.
S2ANET_API s2anet_error s2anet_nms(const s2anet_call* call, const void* boxes,
                                   const int64_t* labels, int64_t count, double threshold,
                                   uint8_t* keep);
