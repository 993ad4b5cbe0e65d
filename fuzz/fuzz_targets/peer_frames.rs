#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pvrdmad_fuzz::peer_frames::run(bytes).unwrap());
