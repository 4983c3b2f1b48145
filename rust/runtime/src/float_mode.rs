//! Gives kernels IEEE arithmetic, whatever mode the calling thread is in.
//!
//! `torch.set_flush_denormal` and code built with `-ffast-math` make a thread flush tiny floats to
//! zero. The pool's threads are started inside calls, so they inherit the standard mode too.

pub fn standard<T>(run: impl FnOnce() -> T) -> T {
    let own = register::get();
    if own & !register::FLAGS == register::STANDARD {
        return run();
    }
    register::set(register::STANDARD);
    let result = run();
    register::set(own);
    result
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub const STANDARD: u32 = 0x1f80;
    /// These record past exceptions, and are no part of the mode.
    pub const FLAGS: u32 = 0x3f;

    pub fn get() -> u32 {
        let mut mode = 0;
        // SAFETY: it writes only `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut mode, options(nostack)) };
        mode
    }

    pub fn set(mode: u32) {
        // SAFETY: it is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &mode, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const STANDARD: u64 = 0;
    pub const FLAGS: u64 = 0;

    pub fn get() -> u64 {
        let mode;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack)) };
        mode
    }

    pub fn set(mode: u64) {
        // SAFETY: it is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const STANDARD: u32 = 0;
    pub const FLAGS: u32 = 0;

    pub fn get() -> u32 {
        STANDARD
    }

    pub fn set(_: u32) {}
}
