//! Hints to the compiler and the processor. None changes a result.
#![allow(unsafe_code)]

/// Returns `value`, which the compiler must have in a register here and can then assume nothing of. That
/// keeps it from unrolling a short loop, or from reordering a long one until its values no longer fit the
/// registers.
#[inline(always)]
pub(crate) fn opaque(value: usize) -> usize {
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    let value = {
        let mut value = value;
        // SAFETY: there is no instruction.
        unsafe { std::arch::asm!("/* {} */", inout(reg) value, options(nomem, nostack, preserves_flags)) };
        value
    };
    value
}

/// [`opaque`] for a pointer.
#[inline(always)]
pub(crate) fn opaque_pointer<T>(pointer: *const T) -> *const T {
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    let pointer = {
        let mut pointer = pointer;
        // SAFETY: there is no instruction.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) pointer, options(readonly, nostack, preserves_flags))
        };
        pointer
    };
    pointer
}

/// Marks the branch that calls it as rarely taken.
#[cold]
#[inline(always)]
pub(crate) fn unlikely() {}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: a prefetch never faults and changes no visible state.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
