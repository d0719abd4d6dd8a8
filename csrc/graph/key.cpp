#include "graph/key.h"

#include <string_view>

#include "graph/builder.h"

namespace lockstep::graph {

size_t KeyHash::operator()(const Key& key) const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)});
}

std::vector<Record> records_of(const Key& key) {
  constexpr size_t kShortestRecord = 6;
  std::vector<Record> records;
  records.reserve(key.size() / kShortestRecord);
  int32_t results = 0;
  for (const int64_t* next = key.data(); next != key.data() + key.size();) {
    const Record& record = records.emplace_back(next, results);
    results += record.result_count();
    next = record.end();
  }
  return records;
}

size_t portable_hash(const Key& key) {
  Key words;
  for (const Record& record : records_of(key)) {
    words.push_back(static_cast<int64_t>(record.op()));
    // The first attribute of these is the address of a text.
    const bool has_text = record.op() == Op::kCheck || record.op() == Op::kCustomCall;
    if (has_text) {
      const std::string_view text = std::bit_cast<const char*>(record.words().front());
      words.insert(words.end(), text.begin(), text.end());
    }
    for (const IntSpan list : {record.operands(), record.words().subspan(has_text ? 1 : 0)})
      words.insert(words.end(), list.begin(), list.end());
    for (int32_t i = 0; i < record.result_count(); ++i) {
      const Shape shape = record.shape(i);
      words.insert(words.end(), shape.dims().begin(), shape.dims().end());
      words.insert(words.end(),
                   {static_cast<int64_t>(shape.dtype()), record.is_flagged(i) ? 1 : 0});
    }
  }
  return KeyHash()(words);
}

Function decode(const Key& key) {
  Function function;
  Values values;
  std::vector<Shape> shapes;
  int32_t origin = -1;
  for (const Record& record : records_of(key)) {
    ++origin;
    if (record.op() == Op::kData) {
      const Tiling* tiling = record.words().empty() ? nullptr : record.as<op::Parameter>().tiling;
      values.push_back(function.parameters.emplace_back(parameter(record.shape(), tiling)));
      function.donated.push_back(record.is_flagged());
      continue;
    }
    if (record.op() == Op::kScalar) {
      values.push_back(function.scalars.emplace_back(scalar(record.shape().dtype(), 0)));
    } else {
      Values operands;
      for (const int64_t operand : record.operands()) operands.push_back(values[operand]);
      shapes.clear();
      for (int32_t i = 0; i < record.result_count(); ++i) shapes.push_back(record.shape(i));
      Words words(record.words().begin(), record.words().end());
      for (Value& result :
           Node::restore(record.op(), std::move(words), shapes, std::move(operands)))
        values.push_back(std::move(result));
      values.back().node().origin = origin;
    }
    for (int32_t i = 0; i < record.result_count(); ++i) {
      const Value& value = values[record.first_result() + i];
      if (record.is_flagged(i))
        (value.dtype() == DType::kToken ? function.effects : function.outputs).push_back(value);
    }
  }
  for (int32_t id = 0; id < std::ssize(values); ++id) values[id].result().id = id;
  return function;
}

}  // namespace lockstep::graph
