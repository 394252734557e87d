// The baseline: every fault on every vector, one at a time, in an instrumented netlist.
// Reads "faults vectors", then "group value" for each fault, then each vector; prints the seconds
// taken, then each fault's count of wrong vectors.
#include <chrono>
#include <cstdint>
#include <iostream>
#include <utility>
#include <vector>

#include "Vtop.h"

int main() {
  std::size_t fault_count, vector_count;
  std::cin >> fault_count >> vector_count;
  std::vector<std::pair<uint32_t, uint32_t>> faults(fault_count);
  std::vector<uint64_t> vectors(vector_count), golden;
  for (auto& fault : faults) std::cin >> fault.first >> fault.second;
  for (auto& vector : vectors) std::cin >> vector;

  Vtop top;
  auto respond = [&](uint64_t vector) {
    top.vector_i = vector;
    top.eval();
    return top.response_o;
  };
  top.fault_group_i = 0;
  for (auto vector : vectors) golden.push_back(respond(vector));

  std::vector<std::size_t> wrong(fault_count);
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t f = 0; f < fault_count; f++) {
    top.fault_group_i = faults[f].first;
    top.fault_value_i = faults[f].second;
    for (std::size_t v = 0; v < vector_count; v++) wrong[f] += respond(vectors[v]) != golden[v];
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::cout << taken.count() << "\n";
  for (auto count : wrong) std::cout << count << "\n";
}
