// The host's form of the PTX in the blob kernel.
#pragma once

inline unsigned short round_to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
