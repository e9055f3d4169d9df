//! Which matrix is multiplied after which. Between a model's products come small kernels that leave the memory idle, so
//! each product for few tokens ends by starting the next one's weights on their way to the L2 cache.

use std::collections::HashMap;

/// What is fetched ahead. It is about what the memory can deliver while those small kernels run.
const MAX_FETCHED_LEN: usize = 8 << 20;
/// Matrices are not forgotten when they are freed, so the record starts anew when it has this many.
const MAX_MATRICES: usize = 1 << 16;

/// The start of a matrix's tiles. It may have been freed since, which is harmless: a prefetch cannot fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Upcoming {
    pub(super) address: u64,
    pub(super) len: u32,
}

#[derive(Debug, Default)]
pub(super) struct Order {
    last: u64,
    /// By a matrix's address, what followed it last time.
    followers: HashMap<u64, Upcoming>,
}

impl Order {
    /// Notes a product with the tiles at this address, of which it is sure to read the first `len` bytes. Returns what
    /// is likely to follow.
    pub(super) fn visit(&mut self, address: u64, len: usize) -> Upcoming {
        if self.followers.len() == MAX_MATRICES {
            self.followers.clear();
        }
        let this = Upcoming { address, len: len.min(MAX_FETCHED_LEN) as u32 };
        self.followers.insert(std::mem::replace(&mut self.last, address), this);
        self.followers.get(&address).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_matrix_is_followed_by_what_followed_it_last_time() {
        let mut order = Order::default();
        let found = [1, 2, 3, 1, 3, 1].map(|address| order.visit(address, 100).address);
        assert_eq!(found, [0, 0, 0, 2, 1, 3]);
    }
}
