#![no_main]

libfuzzer_sys::fuzz_target!(
    init: pvrdmad_fuzz::verbs::load_adapter().unwrap(),
    |bytes: &[u8]| pvrdmad_fuzz::verbs::run(bytes).unwrap()
);
