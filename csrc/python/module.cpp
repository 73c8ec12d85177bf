// zeroband_ext._core: the core, for Python. It knows nothing of torch, so one build serves every
// torch version. Tensors arrive as addresses, and their owners keep them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <csignal>

#include "diloco/diloco_schedule.h"
#include "diloco/gradient_mean.h"
#include "diloco/gradient_schedule.h"
#include "diloco/outer_optimizer.h"
#include "diloco/tuner.h"
#include "python/json.h"
#include "python/layout.h"
#include "runtime/export_listener.h"
#include "runtime/session.h"
#include "runtime/sigterm.h"
#include "runtime/standalone_coordinator.h"
#include "runtime/status_client.h"

namespace py = pybind11;

namespace zeroband::python {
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

std::shared_ptr<LocalModel> model_for(const std::string& offer, uint32_t rank) {
  return std::make_shared<LocalModel>(from_json<Offer>(offer), rank);
}

template <class T>
T schedule_for(const std::string& policy, Id island, const std::string& name) {
  return {from_json<Policy>(policy), island, name};
}

void bind_kernels(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("bfloat16", DType::bfloat16)
      .value("float16", DType::float16);
  py::enum_<CodecId> codec_ids(module, "Codec");
  for (const Codec* codec : codecs())
    codec_ids.value(std::string(codec->name()).c_str(), codec->id());
  module.def("encoded_bytes",
             [](CodecId id, size_t count) { return codec_of(id).max_bytes(count); });
  module.def(
      "encode_pseudo_gradient",
      [](CodecId id, uintptr_t anchor, uintptr_t weights, DType dtype, size_t count,
         uintptr_t out) {
        for (size_t first = 0; first < count; first += kChunkValues) {
          const std::span<float> values = scratch_floats(std::min(kChunkValues, count - first));
          pseudo_gradient(at<float>(anchor) + first,
                          at<std::byte>(weights) + (first * element_bytes(dtype)), dtype, 1,
                          values);
          out += codec_of(id).encode(values, at<std::byte>(out));
        }
      },
      Unlocked());
  module.def("decode", [](CodecId id, uintptr_t in, size_t count, uintptr_t out) {
    codec_of(id).decode(at<std::byte>(in), {at<float>(out), count});
  });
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

void bind_sharers(py::module_& module) {
  using Mark = Sharers::Mark;
  py::enum_<Mark>(module, "Mark")
      .value("arrangement", Mark::arrangement)
      .value("staged", Mark::staged)
      .value("previewed", Mark::previewed)
      .value("written", Mark::written);
  py::class_<Sharers, std::shared_ptr<Sharers>>(module, "Sharers")
      .def(py::init([](int descriptor, std::vector<uint32_t> firsts, uint32_t rank) {
        return std::make_shared<Sharers>(std::make_shared<MemoryFile>(descriptor),
                                         std::move(firsts), rank);
      }))
      .def_property_readonly("size", &Sharers::size)
      .def_property_readonly("position", &Sharers::position)
      .def("allocate", &Sharers::allocate)
      .def("show", &Sharers::show)
      .def("shown", &Sharers::shown)
      .def(
          "wait_until",
          [](const Sharers& sharers, Mark mark, uint64_t value, double seconds) {
            return sharers.wait_until(mark, value, from_seconds(seconds));
          },
          Unlocked())
      .def("is_as_at_fork", &Sharers::is_as_at_fork);
}

void bind_state(py::module_& module) {
  py::class_<Buffer>(module, "Buffer", py::buffer_protocol())
      .def(py::init(&Buffer::allocate))
      .def_buffer([](const Buffer& buffer) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()),
                               static_cast<py::ssize_t>(buffer.size()));
      });
  py::class_<Mode, std::shared_ptr<Mode>>(module, "Mode")
      .def("shards",
           [](const Mode& mode) {
             const LocalModel& model = *mode.model();
             std::vector<std::tuple<uint32_t, std::vector<int64_t>, size_t, uint32_t>> shards;
             shards.reserve(model.shards.size());
             for (size_t i = 0; i < model.shards.size(); ++i) {
               shards.emplace_back(model.shards[i].parameter, model.shards[i].box.offset,
                                   model.offsets[i], model.shards[i].group);
             }
             return shards;
           })
      .def("sharers", &Mode::sharers);
  py::class_<OuterOptimizer, Mode, std::shared_ptr<OuterOptimizer>>(module, "OuterOptimizer")
      .def(py::init([](const std::string& offer, uint32_t rank, std::shared_ptr<Sharers> sharers) {
        return std::make_shared<OuterOptimizer>(model_for(offer, rank), std::move(sharers));
      }))
      .def("seal", &OuterOptimizer::seal, Unlocked())
      .def("seals", &OuterOptimizer::seals, Unlocked())
      .def("room_for_residual", &OuterOptimizer::room_for_residual)
      .def("use_residual", &OuterOptimizer::use_residual)
      .def("has_residual", &OuterOptimizer::has_residual)
      .def("anchor", &OuterOptimizer::anchor)
      .def("momentum", &OuterOptimizer::momentum);
  py::class_<GradientMean, Mode, std::shared_ptr<GradientMean>>(module, "GradientMean")
      .def(py::init([](const std::string& offer, uint32_t rank) {
        return std::make_shared<GradientMean>(model_for(offer, rank));
      }));
  py::class_<Stepped>(module, "Stepped")
      .def(
          "wait",
          [](const Stepped& stepped, double seconds) {
            return stepped.wait_for(from_seconds(seconds)) == std::future_status::ready;
          },
          Unlocked())
      .def("seals", [](const Stepped& stepped) { return stepped.get(); });
  py::enum_<Work::Status>(module, "WorkStatus")
      .value("pending", Work::Status::pending)
      .value("needs_snapshot", Work::Status::needs_snapshot)
      .value("done", Work::Status::done);
  py::class_<Work, std::shared_ptr<Work>>(module, "Work")
      .def(
          "wait", [](Work& work, double seconds) { return work.wait_for(from_seconds(seconds)); },
          Unlocked())
      .def("outcome", [](Work& work) { return to_json(work.result().outcome); })
      .def("islands", [](Work& work) { return to_json(work.result().islands); })
      .def("adopted", [](Work& work) { return work.result().round.adopted; })
      .def("snapshot", [](Work& work) { return work.result().round.snapshot; });
}

// For every optimizer step. A list's own == would compare the values of tensors that are not the
// same.
bool same_objects(const py::list& a, const py::list& b) {
  return std::ranges::equal(std::span(PySequence_Fast_ITEMS(a.ptr()), a.size()),
                            std::span(PySequence_Fast_ITEMS(b.ptr()), b.size()));
}

// Python's signal module can neither read nor put back a handler that was installed from C.
void bind_signals(py::module_& module) {
  module.def("watch_sigterm", watch_sigterm);
  module.def("note_sigterm", note_sigterm);
  module.def("latest_sigterm", [] { return latest_sigterm().count(); });
  using Action = struct sigaction;
  py::class_<Action>(module, "SignalAction")
      .def(py::init([](int number) {
        Action action{};
        sigaction(number, nullptr, &action);
        return action;
      }))
      .def("install",
           [](const Action& action, int number) { sigaction(number, &action, nullptr); });
}

void bind_schedule_records(py::module_& module) {
  py::enum_<StepAction>(module, "StepAction")
      .value("none", StepAction::none)
      .value("join", StepAction::join)
      .value("begin", StepAction::begin)
      .value("begin_overlapped", StepAction::begin_overlapped)
      .value("begin_closing", StepAction::begin_closing)
      .value("begin_again", StepAction::begin_again)
      .value("begin_sync", StepAction::begin_sync)
      .value("begin_probe", StepAction::begin_probe)
      .value("finish", StepAction::finish);
  py::enum_<Effect>(module, "Effect")
      .value("none", Effect::none)
      .value("apply", Effect::apply)
      .value("adopt", Effect::adopt)
      .value("merge", Effect::merge)
      .value("rebase", Effect::rebase)
      .value("discard", Effect::discard)
      .value("resend", Effect::resend)
      .value("conform", Effect::conform);
  py::enum_<Occasion>(module, "Occasion")
      .value("step", Occasion::step)
      .value("land", Occasion::land)
      .value("other", Occasion::other);
  py::class_<Operation>(module, "Operation").def_readonly("weight", &Operation::weight);
  py::class_<StateVersion>(module, "StateVersion")
      .def_readonly("id", &StateVersion::id)
      .def_readonly("round", &StateVersion::round)
      .def_readonly("step", &StateVersion::step)
      .def_readonly("islands", &StateVersion::islands)
      .def_readonly("first", &StateVersion::first)
      .def_readonly("history", &StateVersion::history)
      .def_readonly("loaded", &StateVersion::loaded)
      .def_readonly("revising", &StateVersion::revising)
      .def_readonly("end", &StateVersion::end);
}

// The choice that a run would come to, and what a round of its starting plan would take.
void bind_tuner(py::module_& module) {
  module.def("advise", [](const std::string& given, const std::string& found) {
    const auto policy = from_json<Policy>(given);
    const auto measured = from_json<Measured>(found);
    const Choice start = starting_choice(policy);
    const double seconds = round_seconds(start, measured);
    const bool stays = seconds <= tolerated_wait(static_cast<double>(start.period) * measured.pace);
    return std::pair(to_json(stays ? start : choose(policy, measured, std::nullopt)), seconds);
  });
}

void bind_schedules(py::module_& module) {
  py::class_<Schedule>(module, "Schedule")
      .def_readonly_static("MAX_BAD_ROUNDS", &Schedule::kMaxBadRounds)
      .def_property_readonly("version", &Schedule::version, py::return_value_policy::copy)
      .def_property_readonly("fragments",
                             [](Schedule& schedule) {
                               const RoundPlan& plan = schedule.version().plan;
                               return std::pair(plan.fragment, plan.fragment + plan.span);
                             })
      .def_property_readonly("pinned", [](Schedule& s) { return s.version().tuning.pinned; })
      .def_property_readonly("own_pace",
                             [](Schedule& s) { return s.version().tuning.choice.own_pace; })
      .def_property_readonly("steps", [](Schedule& s) { return s.counts().steps; })
      .def_property_readonly("round_at", [](Schedule& s) { return s.counts().round_at; })
      .def_property_readonly("in_flight", &Schedule::in_flight)
      .def_property_readonly("global_step", &Schedule::global_step)
      .def_property_readonly("unshared_steps", &Schedule::unshared_steps)
      .def_property_readonly("keeps_failing", &Schedule::keeps_failing)
      .def_property("total", &Schedule::total, &Schedule::set_total)
      .def_property_readonly("finished", &Schedule::finished)
      .def_property_readonly("policy", [](Schedule& s) { return to_json(s.policy()); })
      .def_property_readonly("amendment", [](Schedule& s) { return s.version().amendment.id; })
      .def_property_readonly("wants_other_fragments", &Schedule::wants_other_fragments)
      .def("use_fragments_of",
           [](Schedule& s, const std::string& policy) {
             s.use_fragments_of(from_json<Policy>(policy));
           })
      .def_property_readonly("stop_due", &Schedule::stop_due)
      .def("take_end", &Schedule::take_end)
      .def("reopen", &Schedule::reopen)
      .def("join", &Schedule::join)
      .def("resend", &Schedule::resend)
      .def("poll", &Schedule::poll)
      .def("on_join",
           [](Schedule& schedule, Work& work, bool keeps_steps) {
             const Result& result = work.result();
             return schedule.on_join(result.outcome, result.round.adopted != nullptr, keeps_steps);
           })
      .def("finish",
           [](Schedule& schedule, Work& work) {
             return schedule.finish(work.result().outcome, work.result().round.adopted != nullptr);
           })
      .def("save", [](const Schedule& schedule) { return to_json(schedule.save()); })
      .def("restore",
           [](Schedule& schedule, const std::optional<std::string>& saved) {
             schedule.restore(saved ? std::optional(from_json<SavedSchedule>(*saved))
                                    : std::nullopt);
           })
      .def("take_back_round", &Schedule::take_back_round)
      .def("abandon", &Schedule::abandon)
      .def_property_readonly("joined", &Schedule::joined)
      .def("mark_final", &Schedule::mark_final)
      .def("set_state_id", &Schedule::set_state_id)
      .def("revise", &Schedule::revise)
      .def("conform_to", &Schedule::conform_to)
      .def("outbid", &Schedule::outbid)
      .def("succeed", &Schedule::succeed)
      .def("forget_steps", &Schedule::forget_steps);
  py::class_<DiLoCoSchedule, Schedule>(module, "DiLoCoSchedule")
      .def(py::init(&schedule_for<DiLoCoSchedule>))
      .def("count_steps", &DiLoCoSchedule::count_steps)
      .def("count_host", &DiLoCoSchedule::count_host)
      .def("keep_in_lockstep", &DiLoCoSchedule::keep_in_lockstep)
      .def("sync", &DiLoCoSchedule::sync)
      .def_property_readonly("is_last_of_sync", &DiLoCoSchedule::is_last_of_sync)
      .def_property_readonly("awaits_arrival", &DiLoCoSchedule::awaits_arrival)
      .def_property_readonly("missed_periods", &DiLoCoSchedule::missed_periods)
      .def("note_arrival", &DiLoCoSchedule::note_arrival)
      .def("close", &DiLoCoSchedule::close)
      .def("next", &DiLoCoSchedule::next)
      .def_property_readonly("writes_after_this_step", &DiLoCoSchedule::writes_after_this_step)
      .def("begin", &DiLoCoSchedule::begin)
      .def("restart_count", &DiLoCoSchedule::restart_count);
  py::class_<GradientSchedule, Schedule>(module, "GradientSchedule")
      .def(py::init(&schedule_for<GradientSchedule>))
      .def("open_turn", &GradientSchedule::open_turn)
      .def("next", &GradientSchedule::next)
      .def("count_step", &GradientSchedule::count_step)
      .def("close_turn", &GradientSchedule::close_turn)
      .def_property_readonly("delayed", &GradientSchedule::delayed)
      .def_property_readonly("landed", &GradientSchedule::landed)
      .def_property_readonly("compares_weights", &GradientSchedule::compares_weights)
      .def("begin", &GradientSchedule::begin);
}

void bind_session(py::module_& module) {
  py::class_<HttpProxy>(module, "HttpProxy")
      .def(py::init<std::string, std::string, std::vector<std::string>>())
      .def("serves", &HttpProxy::serves);
  py::class_<Access>(module, "Access")
      .def(py::init<std::vector<int>, std::string, bool, HttpProxy>());
  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init([](const std::string& config, const Access& access) {
        return std::make_shared<Session>(from_json<SessionConfig>(config), access);
      }))
      .def("close", &Session::close, Unlocked())
      .def("claim_index", &Session::claim_index)
      .def("prepare_for_calls", &Session::prepare_for_calls)
      .def("attach", &Session::attach, Unlocked())
      .def("add_to_checksum",
           [](Session& session, Id state, Id part) { session.add_to_checksum({state, part}); })
      .def("announce_landing", [](Session& session, uint64_t answered,
                                  uint64_t lands_at) { session.announce({answered, lands_at}); })
      .def(
          "wait_for_landing",
          [](Session& session, uint64_t question, double seconds) {
            return session.status().wait_for_landing(question, from_seconds(seconds));
          },
          Unlocked())
      .def("submit",
           [](Session& session, Operation operation, std::string note, const Arrays& given,
              Id digest, bool held) {
             operation.note = std::move(note);
             return session.submit({.operation = std::move(operation),
                                    .input = {arrays_of(given), digest},
                                    .held = held});
           })
      .def(
          "release",
          [](Session& session, std::shared_ptr<Work> work, std::shared_ptr<Mode> mode,
             const Arrays& given, const Arrays& out, uint64_t round) {
            session.release(std::move(work), std::move(mode), arrays_of(given), arrays_of(out),
                            round);
          },
          Unlocked())
      .def(
          "step",
          [](Session& session, std::shared_ptr<Work> work, std::shared_ptr<Mode> mode,
             const Arrays& out, double seconds) {
            return session.step(std::move(work), std::move(mode), arrays_of(out),
                                from_seconds(seconds));
          },
          Unlocked())
      .def("sum_doubles",
           [](Session& session, std::string purpose, Buffer data, bool excuses) {
             return session.submit(request_for({.kind = CallKind::all_reduce,
                                                .data = std::move(data),
                                                .dtype = DType::float64,
                                                .purpose = std::move(purpose),
                                                .excuses = excuses}));
           })
      .def("sum_bytes",
           [](Session& session, size_t count) {
             const Buffer data = Buffer::allocate(count);
             std::fill_n(data.data(), count, std::byte{0});
             return session.submit(request_for({.kind = CallKind::all_reduce, .data = data}));
           })
      .def("provide_snapshot", &Session::provide_snapshot)
      .def(
          "set_metrics",
          [](Session& session, const std::string& metrics) {
            session.set_metrics(from_json<Metrics>(metrics));
          },
          Unlocked())
      .def("take_export", &Session::take_export, Unlocked())
      .def("status", [](Session& session) { return to_json(session.status().read()); })
      .def("view", [](Session& session) { return to_json(*session.status().view()); })
      .def("take_events", [](Session& session) { return to_json(session.status().take_events()); })
      .def(
          "wait_for_view",
          [](Session& session, bool started, double seconds) {
            return session.status().wait_for_view(started, from_seconds(seconds));
          },
          Unlocked())
      // The torch layer has its own pybind11, so it gets the session through a capsule.
      .def("capsule", [](const std::shared_ptr<Session>& session) {
        using Held = std::shared_ptr<CallSession>;
        return py::capsule(new Held(session), [](void* held) { delete static_cast<Held*>(held); });
      });
  py::class_<StandaloneCoordinator>(module, "Coordinator")
      .def(py::init([](const std::string& run, const std::string& address, Id id, double timeout,
                       const Access& access) {
        return std::make_unique<StandaloneCoordinator>(run, address, id, from_seconds(timeout),
                                                       access);
      }));
}

std::span<std::byte> bytes_in(const py::buffer_info& buffer) {
  return {static_cast<std::byte*>(buffer.ptr), static_cast<size_t>(buffer.size * buffer.itemsize)};
}

void bind_commands(py::module_& module) {
  module.def(
      "request_status",
      [](const std::string& address, const std::string& request, const Access& access,
         double seconds) {
        return to_json(request_status(access.network(), address, from_json<StatusRequest>(request),
                                      from_seconds(seconds)));
      },
      Unlocked());
  py::class_<BlockingStream>(module, "Stream")
      .def("read",
           [](BlockingStream& stream, const py::buffer& into, double seconds) {
             const py::buffer_info buffer = into.request(true);
             const py::gil_scoped_release unlocked;
             return stream.read(bytes_in(buffer), from_seconds(seconds));
           })
      .def("write",
           [](BlockingStream& stream, const py::buffer& bytes, double seconds) {
             const py::buffer_info buffer = bytes.request();
             const py::gil_scoped_release unlocked;
             return stream.write(bytes_in(buffer), from_seconds(seconds));
           })
      .def("close", &BlockingStream::close);
  module.def(
      "dial_for_export",
      [](const std::string& address, Id island, uint32_t rank, const Access& access,
         double seconds) {
        return BlockingStream::dial(access.network(), address, export_greeting(island, rank),
                                    from_seconds(seconds));
      },
      Unlocked());
  module.def(
      "state_checksum",
      [](uintptr_t anchor, uintptr_t momentum, size_t count) {
        return state_checksum({at<float>(anchor), count}, {at<float>(momentum), count}, 0);
      },
      Unlocked());
}

}  // namespace
}  // namespace zeroband::python

PYBIND11_MODULE(_core, module) {
  namespace python = zeroband::python;
  py::register_local_exception<zeroband::PeerError>(module, "PeerError", PyExc_ConnectionError);
  module.attr("HEADERS_HASH") = ZEROBAND_HEADERS_HASH;
  module.def("same_objects", python::same_objects);
  python::bind_kernels(module);
  python::bind_layout(module);
  python::bind_sharers(module);
  python::bind_state(module);
  python::bind_signals(module);
  python::bind_schedule_records(module);
  python::bind_tuner(module);
  python::bind_schedules(module);
  python::bind_session(module);
  python::bind_commands(module);
}
