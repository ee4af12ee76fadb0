// A program that links Tandem and calls nothing of it. It compiles with NVRTC, as cuDNN does.
#include <nvrtc.h>

#include <iostream>

int main() {
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, "__global__ void nothing() {}", "nothing.cu", 0, nullptr, nullptr);
  const auto result = nvrtcCompileProgram(program, 0, nullptr);
  std::cout << nvrtcGetErrorString(result) << '\n';
  nvrtcDestroyProgram(&program);
  return result == NVRTC_SUCCESS ? 0 : 1;
}
