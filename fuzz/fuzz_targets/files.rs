#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pvrdmad_fuzz::files::run(bytes).unwrap());
