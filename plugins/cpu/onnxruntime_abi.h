// The little of onnxruntime's C interface that a custom operator needs, since its wheels ship no header.
//
// The interface is a table of functions that is only ever appended to. The numbers are places in that
// table, and `Operator` has the layout of OrtCustomOp as of interface version 17.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { TABLE_VERSION = 24, OPERATOR_VERSION = 17, INVALID_ARGUMENT = 2, VARIADIC = 2 };
enum { ANY_TYPE = 0, FLOAT = 1, UINT8 = 2, INT64 = 7, FLOAT16 = 10 };

typedef void* Status;  // NULL for success
typedef void (*const* Table)(void);
typedef struct {
  Table (*table)(uint32_t version);
} TableSource;

static Table ort;
#define ORT(place, ...) ((Status(*)(__VA_ARGS__))ort[place])

#define CreateStatus ORT(0, int, const char*)
#define CreateCustomOpDomain ORT(26, const char*, void**)
#define CustomOpDomain_Add ORT(27, void*, const void*)
#define AddCustomOpDomain ORT(28, void*, void*)
#define GetTensorMutableData ORT(51, void*, void**)
#define KernelInfoGetAttribute_int64 ORT(86, const void*, const char*, int64_t*)
#define KernelContext_GetInput ORT(90, const void*, size_t, void**)
#define KernelContext_GetOutput ORT(91, void*, size_t, const int64_t*, size_t, void**)
#define KernelContext_ParallelFor ORT(274, const void*, void (*)(void*, size_t), size_t, size_t, void*)
#define GetTensorElementTypeAndShapeDataReference ORT(414, const void*, int*, const int64_t**, size_t*)

typedef struct Operator Operator;
struct Operator {
  uint32_t version;
  void* create_without_status;
  const char* (*name)(const Operator*);
  const char* (*provider)(const Operator*);
  int (*input_type)(const Operator*, size_t);
  size_t (*input_count)(const Operator*);
  int (*output_type)(const Operator*, size_t);
  size_t (*output_count)(const Operator*);
  void* compute_without_status;
  void (*destroy)(void* kernel);
  int (*input_kind)(const Operator*, size_t);
  int (*output_kind)(const Operator*, size_t);
  int (*input_memory)(const Operator*, size_t);
  int (*least_inputs)(const Operator*);
  int (*inputs_are_alike)(const Operator*);
  int (*least_outputs)(const Operator*);
  int (*outputs_are_alike)(const Operator*);
  Status (*create)(const Operator*, Table, const void* info, void** kernel);
  Status (*compute)(void* kernel, void* context);
  void* infer_shapes;
  int (*first_opset)(const Operator*);
  int (*last_opset)(const Operator*);
};
