// The Python module of one CPU level. Addresses arrive as integers and structs as tuples, all made
// by agrikern/runtime/native.py and the ops' launchers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "gemm.h"
#include "kernels.h"
#include "sequence.h"

namespace py = pybind11;

namespace agrikern {
namespace {

// Wire<T>::Type is how Python spells a T, and Wire<T>::read converts it.
template <class T>
struct Wire {
  using Type = T;
  static T read(T value, const Relocator&) { return value; }
};

template <class T>
struct Wire<T*> {
  using Type = uintptr_t;
  static T* read(Type address, const Relocator& moved) {
    return reinterpret_cast<T*>(moved(address));
  }
};

template <>
struct Wire<DType> {
  using Type = int;
  static DType read(int code, const Relocator&) { return DType(code); }
};

template <class Struct, class... Fields>
struct TupleWire {
  using Type = std::tuple<typename Wire<Fields>::Type...>;
  static Struct read(const Type& tuple, const Relocator& moved) {
    return std::apply(
        [&](const auto&... field) { return Struct{Wire<Fields>::read(field, moved)...}; }, tuple);
  }
};

using Floats = const float*;
template <>
struct Wire<Map> : TupleWire<Map, void*, DType, Index, Index, Index, Index, Index> {};
template <>
struct Wire<Nchw> : TupleWire<Nchw, void*, DType, Index, Index, Index, Index> {};
template <>
struct Wire<EpilogueArgs> : TupleWire<EpilogueArgs, Floats, Floats, Floats, Floats, float, int,
                                      float, Floats, Floats, bool> {};
template <>
struct Wire<Tracking> : TupleWire<Tracking, float*, float*, int64_t*, float> {};
template <>
struct Wire<Filter>
    : TupleWire<Filter, Floats, Index, Index, Index, Index, Index, Index, Index, Index, bool> {};
template <>
struct Wire<Source> : TupleWire<Source, Map, bool> {};
template <>
struct Wire<Geometry> : TupleWire<Geometry, Pair, Pair, Pair> {};
template <>
struct Wire<Heads>
    : TupleWire<Heads, float*, Index, Index, Index, Index, Index, Index, Index, Index> {};
template <>
struct Wire<Stencil> : TupleWire<Stencil, Floats, Index, Index> {};
template <>
struct Wire<Mlp> : TupleWire<Mlp, Floats, Floats, Floats, Floats, Index, float, bool, bool> {};
template <>
struct Wire<Spatial> : TupleWire<Spatial, Floats, Floats, Index, bool, bool, float*, float*> {};
template <>
struct Wire<GateGradient>
    : TupleWire<GateGradient, Map, Map, Floats, Floats, Spatial, Floats, Floats, bool> {};
template <>
struct Wire<ChannelConv> : TupleWire<ChannelConv, Floats, Floats, Index> {};
template <>
struct Wire<Decoding> : TupleWire<Decoding, Floats, Floats, int, Index, float, float> {};
template <>
struct Wire<Qkv> : TupleWire<Qkv, Map, Map, Map> {};
template <>
struct Wire<Weighting> : TupleWire<Weighting, Floats, int, float, int, float> {};

template <>
struct Wire<Focus> : TupleWire<Focus, float, float, float, float> {};

template <class T>
struct Wire<std::vector<T>> {
  using Type = std::vector<typename Wire<T>::Type>;
  static std::vector<T> read(const Type& items, const Relocator& moved) {
    std::vector<T> values;
    for (const auto& item : items) values.push_back(Wire<T>::read(item, moved));
    return values;
  }
};

thread_local Sequence* recording = nullptr;  // takes each call that this thread completes

// A bound kernel returns None, or the scratch that it needs before it can go further.
template <class... Args>
void bind(py::module_& module, const char* name, void (*kernel)(Team&, Args...)) {
  module.def(
      name,
      [kernel](const Resources& resources,
               typename Wire<Args>::Type... args) -> std::optional<std::pair<bool, Index>> {
        Team team = team_of(resources);
        try {
          kernel(team, Wire<Args>::read(args, {})...);
        } catch (const Shortfall& shortfall) {
          return {{shortfall.of_workers, shortfall.bytes}};
        }
        if (recording) {
          const auto again = [=](Team& team, const Relocator& moved) {
            kernel(team, Wire<Args>::read(args, moved)...);
          };
          recording->launches.push_back({again, {}});
        }
        return {};
      },
      py::call_guard<py::gil_scoped_release>());
}

// The levels that this CPU and its operating system can run, slowest first.
std::vector<std::string> supported_levels() {
  std::vector<std::string> levels{"baseline"};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return levels;
  levels.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    levels.push_back("avx512");
#endif
  return levels;
}

// Whether this CPU has AVX512_BF16, and AMX_BF16. Older compilers know neither by name.
std::pair<bool, bool> bf16_instructions() {
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  const bool amx = d >> 22 & 1;
  return {a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1, amx};
#else
  return {false, false};
#endif
}

// Whether dicts[i].get(keys[i], absent) is values[i] for each i. A model's guard asks this of
// thousands of entries on every call, while all other threads wait.
bool entries_hold(const py::list& dicts, const py::list& keys, const py::list& values,
                  py::handle absent) {
  for (size_t i = 0; i < std::min({dicts.size(), keys.size(), values.size()}); ++i) {
    const auto item = [i](const py::list& list) { return PyList_GET_ITEM(list.ptr(), i); };
    const PyObject* expected = item(values);
    const PyObject* found = PyDict_GetItemWithError(item(dicts), item(keys));
    if (!found && PyErr_Occurred()) throw py::error_already_set();
    if ((found ? found : absent.ptr()) != expected) return false;
  }
  return true;
}

void start(uintptr_t parallel_for) {
  machine.parallel_for = reinterpret_cast<ParallelFor>(parallel_for);
#if defined(AGRIKERN_WIDE)
  machine.has_dot = true;  // dot_add spells it out
#else
  machine.has_dot = kCompilesDot && bf16_instructions().first;
#endif
#if defined(_SC_LEVEL2_CACHE_SIZE)
  machine.l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  if (machine.l2_bytes <= 0) machine.l2_bytes = 512 << 10;  // not reported on most Arm systems
}

}  // namespace

PYBIND11_MODULE(AGRIKERN_MODULE, module) {
  module.def("start", start);
  module.def("supported_levels", supported_levels);
  module.def("entries_hold", entries_hold);
  module.def("has_dot", [] { return machine.has_dot; });
  module.attr("has_amx") = bf16_instructions().second;
  module.def("packed_size", [](const Wire<Filter>::Type& filter, int dtype) {
    return packed_size(Wire<Filter>::read(filter, {}), DType(dtype));
  });
  module.attr("lanes") = kLanes;
  module.attr("panel") = kPanel;
  py::class_<TaskLog>(module, "TaskLog", py::module_local())
      .def(py::init())
      .def_readonly("regions", &TaskLog::regions);
  module.def("log_tasks_into", [](TaskLog* log) { task_log = log; });
  py::class_<Sequence>(module, "Sequence", py::module_local())
      .def(py::init())
      .def("__len__", [](const Sequence& sequence) { return sequence.launches.size(); })
      .def("extend", &Sequence::extend)
      .def("run", &Sequence::run, py::call_guard<py::gil_scoped_release>());
  module.def("record_into", [](Sequence* sequence) { recording = sequence; });
#define AGRIKERN_BIND(kernel) bind(module, #kernel, kernel)
  AGRIKERN_BIND(planes_to_map);
  AGRIKERN_BIND(map_to_planes);
  AGRIKERN_BIND(batch_statistics);
  AGRIKERN_BIND(norm_act_forward);
  AGRIKERN_BIND(norm_act_backward);
  AGRIKERN_BIND(nam_forward_nchw);
  AGRIKERN_BIND(pack_filter);
  AGRIKERN_BIND(conv_forward);
  AGRIKERN_BIND(conv_weight_gradient);
  AGRIKERN_BIND(attention_forward);
  AGRIKERN_BIND(attention_backward);
  AGRIKERN_BIND(depthwise_forward);
  AGRIKERN_BIND(depthwise_weight_gradient);
  AGRIKERN_BIND(channel_gate);
  AGRIKERN_BIND(spatial_logits);
  AGRIKERN_BIND(apply_gates);
  AGRIKERN_BIND(logit_gradient);
  AGRIKERN_BIND(spatial_conv_gradient);
  AGRIKERN_BIND(gate_gradient);
  AGRIKERN_BIND(gated_input_gradient);
  AGRIKERN_BIND(eca_forward);
  AGRIKERN_BIND(eca_backward);
  AGRIKERN_BIND(eca_forward_nchw);
  AGRIKERN_BIND(eca_backward_nchw);
  AGRIKERN_BIND(strip_means);
  AGRIKERN_BIND(apply_strip_gates);
  AGRIKERN_BIND(strip_means_nchw);
  AGRIKERN_BIND(apply_strip_gates_nchw);
  AGRIKERN_BIND(strip_logit_gradient);
  AGRIKERN_BIND(strip_input_gradient);
  AGRIKERN_BIND(criss_cross_forward);
  AGRIKERN_BIND(criss_cross_backward);
  AGRIKERN_BIND(weighted_sum_forward);
  AGRIKERN_BIND(weighted_sum_backward);
  AGRIKERN_BIND(channel_sums);
  AGRIKERN_BIND(add_context);
  AGRIKERN_BIND(blend_forward);
  AGRIKERN_BIND(blend_backward);
  AGRIKERN_BIND(pyramid_pool_forward);
  AGRIKERN_BIND(pyramid_pool_backward);
  AGRIKERN_BIND(max_pool_forward);
  AGRIKERN_BIND(max_pool_backward);
  AGRIKERN_BIND(decode_level);
  AGRIKERN_BIND(decode_cells);
  AGRIKERN_BIND(simam_forward);
  AGRIKERN_BIND(simam_forward_nchw);
  AGRIKERN_BIND(simam_backward);
  AGRIKERN_BIND(soft_assign);
  AGRIKERN_BIND(soft_assign_backward);
  AGRIKERN_BIND(box_loss);
  AGRIKERN_BIND(focal_loss);
}

}  // namespace agrikern
