//! Asking Linux for memory's pages before they are written.
#![allow(unsafe_code)]

/// Has the system supply the pages of memory that is about to be filled, if it has none yet. One call costs a quarter
/// less than a fault for each page. The bytes stay as they are, and the system may decline.
#[cfg(target_os = "linux")]
pub(crate) fn prepare_to_fill(bytes: &mut [u8]) {
    /// For less, the calls would not pay.
    const MIN_LEN: usize = 64 << 10;
    if bytes.len() < MIN_LEN {
        return;
    }
    // SAFETY: it only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let skipped = bytes.as_ptr().align_offset(page).min(bytes.len());
    let len = (bytes.len() - skipped) / page * page;
    if len == 0 {
        return;
    }
    let pages = &mut bytes[skipped..][..len];
    // For memory that is there already, the advice would take as long as filling it. One page stands for all.
    let mut residence = 0;
    // SAFETY: both ranges are whole pages of the slice, the first call writes one byte, and neither changes the slice.
    unsafe {
        let is_known = libc::mincore(pages[len - page..].as_mut_ptr().cast(), page, &mut residence) == 0;
        if is_known && residence & 1 == 0 {
            libc::madvise(pages.as_mut_ptr().cast(), len, libc::MADV_POPULATE_WRITE);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn prepare_to_fill(_: &mut [u8]) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_stay_as_they_are() {
        let mut memory = memmap2::MmapMut::map_anon(1 << 20).unwrap();
        memory[..100_000].fill(7);
        prepare_to_fill(&mut memory[3..900_001]);
        assert!(memory.iter().enumerate().all(|(at, &byte)| byte == if at < 100_000 { 7 } else { 0 }));
    }
}
