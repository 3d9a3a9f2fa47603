// As `probe build FILE OPTIONS`, through Boost.Compute's disk cache.
#define CL_TARGET_OPENCL_VERSION 120
#define BOOST_COMPUTE_USE_OFFLINE_CACHE
#include <boost/compute/core.hpp>
#include <chrono>
#include <fstream>
#include <iostream>

int main(int, char **arguments) {
  namespace compute = boost::compute;
  compute::context context(compute::system::platforms()[0].devices()[0]);
  std::ifstream file(arguments[1]);
  std::string source(std::istreambuf_iterator<char>(file), {});
  std::cout << "ready" << std::endl;
  std::cin.get();
  auto started = std::chrono::steady_clock::now();
  auto program = compute::program::build_with_source(source, context, arguments[2]);
  std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
  std::cout << seconds.count() << " 0\n";
}
