//! Keeps a tracer and its tracee on one processor: a step takes longer if it has to wake another.

use libc::cpu_set_t;

/// When dropped, frees this thread again, since its later children would inherit the restriction.
pub struct Neighbours {
    before: cpu_set_t,
}

impl Neighbours {
    pub fn with(process: u32) -> Self {
        // SAFETY: zeros are the empty set, and each call is given a whole one.
        let [before, here] = unsafe {
            let [mut before, mut here]: [cpu_set_t; 2] = std::mem::zeroed();
            assert_eq!(libc::sched_getaffinity(0, size_of_val(&before), &mut before), 0);
            libc::CPU_SET(libc::sched_getcpu().try_into().unwrap(), &mut here);
            [before, here]
        };
        restrict(0, &here);
        restrict(process, &here);
        Self { before }
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        restrict(0, &self.before);
    }
}

fn restrict(thread: u32, processors: &cpu_set_t) {
    let size = size_of_val(processors);
    // SAFETY: the call only reads the set.
    assert_eq!(unsafe { libc::sched_setaffinity(thread.cast_signed(), size, processors) }, 0);
}
