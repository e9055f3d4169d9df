//! An HCT tensor of any variant, or a model file, with its checksums mended. The checks that are made while values
//! are copied must refuse what the parser refuses.
#![no_main]

use weightpack_dct::hct;
use weightpack_fuzz::hct::Case;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(Case { file, options, .. }) = Case::new(input, 1 << 14) else { return };
    let (_, parsed) = (hct::is_hct(&file), hct::parse(&file, &options));
    if let Some((tensor, checks)) = hct::parse_unchecked(&file, &options) {
        assert_eq!(checks.finish(tensor.spectrum().unwrap()).is_ok(), parsed.is_ok());
    }
    let entries = hct::entries(&file, file.len()).ok().flatten().unwrap_or_default();
    let listed = entries.iter().map(|entry| entry.parse(&file[entry.range.clone()], &options));
    for tensor in listed.chain([parsed]).flatten() {
        assert_eq!(tensor.decode().unwrap().len(), tensor.shape().iter().product::<usize>());
    }
});
