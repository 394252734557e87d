// The serial baseline that peers.py builds. It simulates every fault on every vector, one at a
// time, in a netlist to which logic for injecting faults has been added.
//
// It reads decimal numbers from standard input:
//   - the number of faults, the number of vectors, and the bytes in a vector;
//   - for each fault, the value of fault_group_i that selects its net or pin, and its stuck value;
//   - the bytes of each vector.
// It prints the seconds taken, and then each fault's number of wrong vectors.
#include <chrono>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <type_traits>
#include <utility>
#include <vector>

#include "Vtop.h"

int main() {
  Vtop top;
  // Verilator makes a port an integer if it has up to 64 bits, and otherwise an array of words.
  using Vector = std::remove_reference_t<decltype(top.vector_i)>;
  using Response = std::remove_reference_t<decltype(top.response_o)>;

  std::size_t fault_count, vector_count, size;
  std::cin >> fault_count >> vector_count >> size;
  std::vector<std::pair<uint32_t, uint32_t>> faults(fault_count);
  std::vector<Vector> vectors(vector_count);
  for (auto& fault : faults) std::cin >> fault.first >> fault.second;
  std::memset(vectors.data(), 0, vector_count * sizeof(Vector));
  for (auto& vector : vectors) {
    for (std::size_t at = 0, byte; at < size && std::cin >> byte; at++) {
      reinterpret_cast<uint8_t*>(&vector)[at] = byte;
    }
  }

  auto respond = [&](const Vector& vector) {
    top.vector_i = vector;
    top.eval();
    return top.response_o;
  };
  std::vector<Response> golden;
  top.fault_group_i = 0;
  for (auto& vector : vectors) golden.push_back(respond(vector));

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
