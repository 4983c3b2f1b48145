//! The instruction sets that this processor lacks, by LLVM's names.
//!
//! Only those that compiled arithmetic can use are listed. A virtual machine often hides others,
//! such as `sgx` or `pku`, and that must not stop a library from loading.

/// Takes the names that Rust shares with LLVM, and then pairs of those that differ.
#[allow(unused_macros)]
macro_rules! missing {
    ($detected:ident: [$($name:tt)*] $($llvm:literal = $rust:tt)*) => {
        [$(($name, std::arch::$detected!($name)),)* $(($llvm, std::arch::$detected!($rust)),)*]
            .into_iter()
            .filter_map(|(name, is_present)| (!is_present).then_some(name))
            .collect()
    };
}

#[cfg(target_arch = "x86_64")]
pub fn missing() -> Vec<&'static str> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};

    // Rust cannot detect these, so each is a bit of CPUID.
    // SAFETY: every x86-64 processor has CPUID. Rust 1.89 calls it unsafe, and later ones do not.
    #[allow(unused_unsafe)]
    let (amd, has_apx) = unsafe {
        let has_apx = __cpuid(0).eax >= 7 && __cpuid_count(7, 1).edx >> 21 & 1 == 1;
        (__cpuid(0x8000_0001).ecx, has_apx)
    };
    let others = [
        (&["xop"][..], amd >> 11 & 1 == 1),
        (&["fma4"], amd >> 16 & 1 == 1),
        (
            &["egpr", "ndd", "nf", "ccmp", "ppx", "push2pop2", "zu"],
            has_apx,
        ),
    ];
    let others = others.into_iter().filter(|(_, is_present)| !is_present);
    let mut names: Vec<_> = missing!(is_x86_feature_detected:
        ["sse3" "ssse3" "sse4.1" "sse4.2" "sse4a" "popcnt" "lzcnt" "movbe" "bmi2" "tbm" "avx" "avx2"
        "fma" "f16c" "gfni" "avxvnni" "avxvnniint8" "avxvnniint16" "avxifma" "avxneconvert"
        "avx512f" "avx512cd" "avx512bw" "avx512dq" "avx512vl" "avx512ifma" "avx512vbmi"
        "avx512vbmi2" "avx512vnni" "avx512bitalg" "avx512vpopcntdq" "avx512bf16" "avx512fp16"]
        "bmi" = "bmi1"
    );
    names.extend(others.flat_map(|(names, _)| names));
    names
}

#[cfg(target_arch = "aarch64")]
pub fn missing() -> Vec<&'static str> {
    missing!(is_aarch64_feature_detected:
        ["neon" "dotprod" "i8mm" "bf16" "rdm" "sve" "sve2" "lse" "rcpc" "jsconv"]
        "fullfp16" = "fp16" "fp16fml" = "fhm" "complxnum" = "fcma" "fptoint" = "frintts"
    )
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn missing() -> Vec<&'static str> {
    Vec::new()
}
