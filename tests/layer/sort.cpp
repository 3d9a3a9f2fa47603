// Sorts on the device with Boost.Compute, and prints a checksum of the order.
#define CL_TARGET_OPENCL_VERSION 120
#include <boost/compute/algorithm/sort.hpp>
#include <boost/compute/container/vector.hpp>
#include <cstdio>

int main() {
  std::vector<int> host(3000);
  for (size_t i = 0; i < host.size(); i++) host[i] = i * 7919 % 10007;
  auto queue = boost::compute::system::default_queue();
  boost::compute::vector<int> values(host.begin(), host.end(), queue);
  boost::compute::sort(values.begin(), values.end(), queue);
  boost::compute::copy(values.begin(), values.end(), host.begin(), queue);
  long sum = 0;
  for (size_t i = 0; i < host.size(); i++) sum += host[i] * long(i);
  std::printf("%d %ld\n", std::is_sorted(host.begin(), host.end()), sum);
}
