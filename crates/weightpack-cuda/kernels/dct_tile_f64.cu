// The FFT in shared memory, for f64 and any size. Each kernel has its own module, so only those in use are compiled.
#include "dct_tile.cuh"

extern "C" __global__ void __launch_bounds__(512, 1)
    dct_tile_f64(const __grid_constant__ dct::TileArguments<double> arguments) {
    dct::transform_tile(arguments, arguments.shape, arguments.inverse);
}
