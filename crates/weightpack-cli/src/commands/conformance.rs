//! `conformance`.

use std::io::Write;

use serde_json::{Value, json};
use weightpack::cuda::Gpu;
use weightpack::cuda::hct::Decoder;
use weightpack::{Device, Error, Result};
use weightpack_dct::conformance::{self, Outcome};

use crate::arguments::Conformance;
use crate::console::Console;

const FAILED: u8 = 1;
const NO_GPU: u8 = 2;

pub fn run(Conformance { device, common }: &Conformance) -> Result<u8> {
    let (outcomes, place) = if let Device::Cuda(ordinal) = *device {
        let start = || -> Result<_> {
            let gpu = Gpu::open(ordinal)?;
            Ok((Decoder::new(&gpu, 1)?, format!("{device} ({})", gpu.info().name)))
        };
        match start() {
            Ok((mut decoder, place)) => {
                (conformance::run(|spectrum| decoder.decode_spectrum(spectrum))?, place)
            }
            Err(error) => {
                let advice = "--device cpu runs the vectors without one";
                let _ = writeln!(std::io::stderr(), "weightpack: the GPU did not start: {error}; {advice}");
                return Ok(NO_GPU);
            }
        }
    } else {
        (conformance::run(|spectrum| spectrum.decode().map_err(Error::from))?, device.to_string())
    };

    let passed = outcomes.iter().filter(|outcome| outcome.passed).count();
    let json = || {
        let vector = |Outcome { name, shape, measured, expected, passed, .. }: &Outcome| json!({ "name": name, "shape": shape, "measured": measured, "expected": expected, "passed": passed });
        json!({ "device": device.to_string(), "vectors": outcomes.iter().map(vector).collect::<Value>() })
    };
    Console(common).summary(json, || {
        let row = |Outcome { name, shape: [rows, cols], measured, expected, passed, .. }: &Outcome| {
            let status = if *passed { "PASS" } else { "FAIL" };
            format!("{name:<15} {rows}x{cols}    {measured:.6}  {expected:.6}  {status}\n")
        };
        let (rows, count) = (String::from_iter(outcomes.iter().map(row)), outcomes.len());
        format!(
            "name            shape  measured  expected  status\n{rows}{passed} of {count} passed on {place}"
        )
    })?;
    Ok(if passed == outcomes.len() { 0 } else { FAILED })
}
