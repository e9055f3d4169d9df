//! What the vector instruction sets share.
#![allow(unsafe_code)]

/// Reinterprets integers as others of the same size.
pub(super) fn cast<A: Plain, B: Plain>(value: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: the sizes agree, neither type has padding, and any bits are valid for them.
    unsafe { std::mem::transmute_copy(&value) }
}

/// Integers, and vectors and arrays of them.
pub(super) trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

/// For each mask of eight lanes, the shuffle that deals consecutive words to the marked lanes.
pub(super) static EXPAND: [[u8; 16]; 256] = shuffles(true);
/// For each mask of eight lanes, the shuffle that moves the marked lanes' words to the end.
pub(super) static COMPRESS: [[u8; 16]; 256] = shuffles(false);

const fn shuffles(expand: bool) -> [[u8; 16]; 256] {
    let mut table = [[0x80; 16]; 256];
    let mut index = 0;
    while index < 256 * 8 {
        let (mask, lane): (usize, usize) = (index / 8, index % 8);
        if mask >> lane & 1 == 1 {
            let rank = (mask & ((1 << lane) - 1)).count_ones() as usize;
            let (to, from) =
                if expand { (lane, rank) } else { (8 - mask.count_ones() as usize + rank, lane) };
            table[mask][2 * to] = 2 * from as u8;
            table[mask][2 * to + 1] = 2 * from as u8 + 1;
        }
        index += 1;
    }
    table
}
