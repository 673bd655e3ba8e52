//! Carries a secret through a panic, and then stores it back and forth.

fn main() {
    let key = std::fs::read("key1").unwrap();
    let secret = u64::from(key[0]);
    std::panic::set_hook(Box::new(|_| {}));
    let payload = std::panic::catch_unwind(|| std::panic::panic_any(secret)).unwrap_err();
    let secret = *payload.downcast::<u64>().unwrap();
    for round in 0..10_000 {
        std::hint::black_box(secret + round % 2);
    }
    println!("done");
}
