#include "python/json.h"

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>

#include "diloco/schedule.h"
#include "diloco/tuner.h"
#include "protocol/record_json.h"
#include "runtime/session_config.h"
#include "runtime/status_cell.h"

namespace zeroband::python {

template <class T>
std::string to_json(const T& value) {
  boost::json::value out;
  records::write(value, out, records::Defaults::written);
  return boost::json::serialize(out);
}

template <class T>
T from_json(std::string_view text) {
  boost::json::parse_options options;
  options.numbers = boost::json::number_precision::precise;
  T value;
  records::read(boost::json::parse(text, {}, options), value);
  return value;
}

template std::string to_json(const Choice&);
template std::string to_json(const Outcome&);
template std::string to_json(const Policy&);
template std::string to_json(const RunStatus&);
template std::string to_json(const SavedSchedule&);
template std::string to_json(const Status&);
template std::string to_json(const View&);
template std::string to_json(const std::vector<Event>&);
template std::string to_json(const std::vector<IslandView>&);
template Measured from_json(std::string_view);
template Metrics from_json(std::string_view);
template Offer from_json(std::string_view);
template Policy from_json(std::string_view);
template SavedSchedule from_json(std::string_view);
template SessionConfig from_json(std::string_view);
template StatusRequest from_json(std::string_view);

}  // namespace zeroband::python
