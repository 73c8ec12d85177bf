// zeroband_ext._core: the core, for Python. It knows nothing of torch, so one build serves every
// torch version. Tensors arrive as addresses, and their owners keep them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "run/island.h"
#include "run/switchboard.h"

namespace py = pybind11;

namespace zeroband {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;
using Arrays = std::vector<std::pair<uintptr_t, DType>>;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

ShardArrays arrays_of(const Arrays& arrays) {
  ShardArrays shards;
  for (const auto& [address, dtype] : arrays) shards.push_back({at<std::byte>(address), dtype});
  return shards;
}

Time from_seconds(double seconds) { return Time(static_cast<int64_t>(seconds * 1000)); }

void bind_kernels(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("bfloat16", DType::bfloat16)
      .value("float16", DType::float16);
  py::enum_<Codec>(module, "Codec")
      .value("fp32", Codec::fp32)
      .value("bf16", Codec::bf16)
      .value("int8", Codec::int8)
      .value("int4", Codec::int4);
  module.def("encoded_bytes", encoded_bytes);
  module.def(
      "encode_pseudo_gradient",
      [](Codec codec, uintptr_t anchor, uintptr_t weights, DType dtype, size_t count,
         uintptr_t out) {
        std::vector<float> piece(kChunkValues);
        for (size_t first = 0; first < count; first += kChunkValues) {
          const auto values = std::span(piece).first(std::min(kChunkValues, count - first));
          pseudo_gradient(at<float>(anchor) + first,
                          at<std::byte>(weights) + (first * element_bytes(dtype)), dtype, 1,
                          values);
          encode(codec, values, at<std::byte>(out) + encoded_bytes(codec, first));
        }
      },
      Unlocked());
  module.def("decode", [](Codec codec, uintptr_t in, size_t count, uintptr_t out) {
    decode(codec, at<std::byte>(in), {at<float>(out), count});
  });
  module.def(
      "shift",
      [](uintptr_t weights, uintptr_t anchor, uintptr_t sent, DType dtype, size_t count) {
        shift(at<void>(weights), dtype, {at<float>(anchor), count}, at<void>(sent));
      },
      Unlocked());
  module.def("release_zeros",
             [](uintptr_t address, size_t size) { release_zeros({at<std::byte>(address), size}); });
  module.def(
      "digest_box",
      [](uintptr_t values, std::vector<int64_t> offset, std::vector<int64_t> size,
         const std::vector<int64_t>& shape) {
        const Box box{std::move(offset), std::move(size)};
        return digest_box({at<float>(values), static_cast<size_t>(box.volume())}, box, shape);
      },
      Unlocked());
}

void bind_state(py::module_& module) {
  py::class_<Buffer>(module, "Buffer", py::buffer_protocol())
      .def(py::init(&Buffer::allocate))
      .def_buffer([](const Buffer& buffer) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()),
                               static_cast<py::ssize_t>(buffer.size()));
      });
  py::class_<OuterState, std::shared_ptr<OuterState>>(module, "OuterState")
      .def(py::init([](const std::string& offer, uint32_t rank, bool outer_step, Codec codec,
                       float lr, float momentum, uint32_t fragments) {
        return std::make_shared<OuterState>(std::make_shared<Holding>(
            from_json<Offer>(offer), rank, Rules{outer_step, codec, {lr, momentum}, fragments}));
      }))
      .def("anchor", &OuterState::anchor)
      .def("momentum", &OuterState::momentum)
      .def(
          "apply",
          [](OuterState& state, Ticket& ticket, const Arrays& weights) {
            if (const auto update = std::exchange(ticket.result().update, std::nullopt)) {
              state.apply(*update, arrays_of(weights));
            }
          },
          Unlocked());
  py::enum_<Ticket::Status>(module, "TicketStatus")
      .value("pending", Ticket::Status::pending)
      .value("needs_snapshot", Ticket::Status::needs_snapshot)
      .value("done", Ticket::Status::done);
  py::class_<Ticket, std::shared_ptr<Ticket>>(module, "Ticket")
      .def(
          "wait",
          [](Ticket& ticket, double seconds) { return ticket.wait_for(from_seconds(seconds)); },
          Unlocked())
      .def("outcome", [](Ticket& ticket) { return to_json(ticket.result().outcome); })
      .def("places", [](Ticket& ticket) { return to_json(ticket.result().places); })
      .def("adopted", [](Ticket& ticket) { return ticket.result().adopted; })
      .def("snapshot", [](Ticket& ticket) { return ticket.result().snapshot; });
}

void bind_island(py::module_& module) {
  py::class_<Access>(module, "Access").def(py::init<std::vector<int>, std::string, bool>());
  py::class_<Island, std::shared_ptr<Island>>(module, "Island")
      .def(py::init([](const std::string& config, const Access& access) {
        return std::make_shared<Island>(from_json<IslandConfig>(config), access);
      }))
      .def("close", &Island::close, Unlocked())
      .def("claim_index", &Island::claim_index)
      .def("prepare_for_calls", &Island::prepare_for_calls)
      .def("attach",
           [](Island& island, std::shared_ptr<OuterState> state, const std::string& lineage,
              bool adaptable) {
             island.attach(std::move(state), from_json<Lineage>(lineage), adaptable);
           })
      .def("begin",
           [](Island& island, const std::string& operation, const Arrays& weights, Id digest) {
             return island.begin(from_json<Operation>(operation), arrays_of(weights), digest);
           })
      .def("sum_doubles",
           [](Island& island, std::string purpose, Buffer data) {
             return island.call({.kind = CallKind::all_reduce,
                                 .data = std::move(data),
                                 .dtype = DType::float64,
                                 .purpose = std::move(purpose)});
           })
      .def("sum_bytes",
           [](Island& island, size_t count) {
             const Buffer data = Buffer::allocate(count);
             std::fill_n(data.data(), count, std::byte{0});
             return island.call({.kind = CallKind::all_reduce, .data = data});
           })
      .def("provide_snapshot",
           [](Island& island, std::shared_ptr<Ticket> ticket, const py::bytes& snapshot) {
             island.provide_snapshot(std::move(ticket),
                                     Buffer::copy_of(std::string_view(snapshot)));
           })
      .def("set_figures",
           [](Island& island, uint64_t steps, double waiting, double running, double round) {
             island.set_figures({.steps = steps,
                                 .seconds_waiting = waiting,
                                 .seconds_running = running,
                                 .round_seconds = round});
           })
      .def("bulletin", [](Island& island) { return to_json(island.board().read()); })
      .def("take_events", [](Island& island) { return island.board().take_events(); })
      .def(
          "wait_for_view",
          [](Island& island, bool started, double seconds) {
            return island.board().wait_for_view(started, from_seconds(seconds));
          },
          Unlocked())
      // The torch layer has its own pybind11, so it gets the island through a capsule.
      .def("capsule", [](const std::shared_ptr<Island>& island) {
        return py::capsule(new std::shared_ptr<Island>(island),
                           [](void* held) { delete static_cast<std::shared_ptr<Island>*>(held); });
      });
  py::class_<StandaloneCoordinator>(module, "Coordinator")
      .def(py::init([](const std::string& run, const std::string& address, Id id, double timeout,
                       const Access& access) {
        return std::make_unique<StandaloneCoordinator>(run, address, id, from_seconds(timeout),
                                                       access);
      }));
  module.def(
      "inquire",
      [](const std::string& address, const std::string& run, const Access& access, double seconds) {
        return to_json(
            inquire(Security(access.token, access.insecure), address, run, from_seconds(seconds)));
      },
      Unlocked());
}

}  // namespace
}  // namespace zeroband

PYBIND11_MODULE(_core, module) {
  py::register_local_exception<zeroband::PeerError>(module, "PeerError", PyExc_ConnectionError);
  zeroband::bind_kernels(module);
  zeroband::bind_state(module);
  zeroband::bind_island(module);
}
