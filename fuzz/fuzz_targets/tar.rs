//! A tar file, with the checksums of its headers mended.
#![no_main]

const BLOCK_LEN: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = input.to_vec();
    for header in input.chunks_exact_mut(BLOCK_LEN).filter(|block| block[257..].starts_with(b"ustar")) {
        header[CHECKSUM].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[CHECKSUM].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
    }
    input.resize(input.len().next_multiple_of(BLOCK_LEN) + BLOCK_LEN, 0);
    weightpack_fuzz::file::check(&input);
});
