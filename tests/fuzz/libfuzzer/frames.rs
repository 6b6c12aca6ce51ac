#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ferrywire_test_fuzz::frames::run(input);
});
