// The FFT in scratch memory, for f32.
#include "dct_long.cuh"

extern "C" __global__ void __launch_bounds__(256, 4)
    dct_long_f32(const __grid_constant__ dct::LongArguments<float> arguments) {
    dct::run_phase(arguments);
}
