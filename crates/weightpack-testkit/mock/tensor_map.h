// What the mock driver puts in a tensor map: a bf16 matrix that is copied in boxes of 64 columns.
#pragma once

#include <cstdint>

struct BoxedMatrix {
    unsigned char* address;
    uint64_t columns, rows, row_bytes, box_rows;
};
