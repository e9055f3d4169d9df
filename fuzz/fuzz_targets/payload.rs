//! A payload of the tensor codec or of a filter, on every instruction set, against the reference decoder.
#![no_main]

use weightpack_fuzz::payload::Case;
use weightpack_rans::Isa;
use weightpack_testkit::reference;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(case) = Case::new(input) else { return };
    let expected = match case.is_filtered {
        false => reference::chunk(case.payload, case.len),
        true => reference::filtered(case.payload, case.len, case.base),
    };
    for isa in Isa::available() {
        assert!(case.on_cpu(isa) == expected, "{isa} and the reference differ");
    }
});
