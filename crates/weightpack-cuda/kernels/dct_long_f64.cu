// The FFT in scratch memory, for f64.
#include "dct_long.cuh"

extern "C" __global__ void __launch_bounds__(256, 2)
    dct_long_f64(const __grid_constant__ dct::LongArguments<double> arguments) {
    dct::run_phase(arguments);
}
