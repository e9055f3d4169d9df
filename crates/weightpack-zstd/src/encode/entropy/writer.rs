//! Writing bit streams.
#![allow(unsafe_code)]

/// Appends bits to a vector, lowest first.
pub(super) struct BitWriter<'a> {
    out: &'a mut Vec<u8>,
    cursor: *mut u8,
    /// The last place where a whole word fits.
    limit: *mut u8,
    bits: u64,
    count: u32,
}

impl<'a> BitWriter<'a> {
    /// Starts a stream of at most `max_bits`, not counting its end.
    #[inline(always)]
    pub fn new(out: &'a mut Vec<u8>, max_bits: usize) -> Self {
        let room = max_bits / 8 + 1;
        out.reserve(room + 8);
        let cursor: *mut u8 = out.spare_capacity_mut().as_mut_ptr().cast();
        Self { out, cursor, limit: cursor.wrapping_add(room), bits: 0, count: 0 }
    }

    /// The bits waiting for a flush. They must stay under 64, and a flush leaves at most 7.
    #[inline(always)]
    pub fn pending(&self) -> u32 {
        self.count
    }

    /// Adds `value`, which has no bits above its lowest `count`.
    #[inline(always)]
    pub fn put(&mut self, value: u64, count: u32) {
        debug_assert!(self.count + count < 64 && value >> count == 0);
        self.bits |= value.wrapping_shl(self.count);
        self.count += count;
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        assert!(self.cursor <= self.limit && self.count < 64);
        // SAFETY: just checked.
        unsafe { self.flush_unchecked() }
    }

    /// # Safety
    /// No more bits may have been put than `new` was told, and fewer than 64 may be pending.
    #[inline(always)]
    pub unsafe fn flush_unchecked(&mut self) {
        debug_assert!(self.cursor <= self.limit && self.count < 64);
        // SAFETY: `new` reserved a word past the end of that many bits.
        unsafe {
            self.cursor.cast::<u64>().write_unaligned(self.bits.to_le());
            self.cursor = self.cursor.add(self.count as usize / 8);
        }
        self.bits = self.bits.wrapping_shr(self.count & !7);
        self.count &= 7;
    }

    /// Ends a stream that is read forwards.
    #[inline(always)]
    pub fn pad(mut self) {
        self.flush();
        // SAFETY: the flush wrote every byte up to the cursor, and the one there if it holds any bits.
        unsafe {
            let whole = self.cursor.offset_from_unsigned(self.out.as_ptr());
            self.out.set_len(whole + usize::from(self.count > 0));
        }
    }

    /// Ends a stream that is read backwards from a marker.
    #[inline(always)]
    pub fn mark(mut self) {
        self.flush();
        self.put(1, 1);
        self.pad();
    }
}
