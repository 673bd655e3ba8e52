/* The protocol of rewriter/runtime/src/turns/, for spin.
 *
 * Up to three THREADS, the last two of one domain, each run some INSTRUCTIONS on two pages. Each page has one granule with a byte for each
 * thread. A thread writes only its own byte, so whatever it loads from there must be what it last stored.
 * Each step that the processor makes apart is a step here, and a thread may be asked for its turn at any time.
 *
 * With SHARED, processes share the first page, so it never gets an owner. Any other name that is tested below weakens the protocol, and must lead to an error.
 */
#define FROZEN 2
#define NOBODY 9
#ifdef SHARED
#define is_private(page) (page != 0)
#else
#define is_private(page) true
#endif
#define domain (_pid == 0 -> 0 : 1)
#define own (1 << _pid)

byte data[2], mask[2];
/* The second page starts with an owner, so that few instructions reach every change of state. */
byte owner[2] = {FROZEN, 1};
byte running[2] = NOBODY;
byte stopper = NOBODY;
byte epoch;

inline lend() { running[domain] = NOBODY }

inline take() {
    do
    :: atomic { running[domain] == NOBODY -> running[domain] = _pid };
#ifdef NO_LOOK_AFTER_TAKING
       break
#else
       if
       :: stopper == NOBODY -> break
       :: else -> lend(); stopper == NOBODY
       fi
#endif
    od
}

inline end_handshake() { atomic { epoch++; stopper = NOBODY } }

#define may(page, writes) (stopper == _pid || owner[page] == domain || !writes && owner[page] == FROZEN)

/* Comes before each access to a mask. No right is lost between the two, since the thread is running. */
inline fault(page, writes) {
    skip;
    do
    :: may(page, writes) -> break
    :: else ->
       atomic { seen = epoch; lend() };
       atomic { stopper == NOBODY -> stopper = _pid };
#ifndef NO_HANDSHAKE
       running[0] == NOBODY;
       running[1] == NOBODY;
#endif
       if
       :: writes && is_private(page) -> owner[page] = domain
       :: !writes && owner[page] != domain -> owner[page] = FROZEN
       :: else
       fi;
#ifdef NO_STEPPING
       seen = epoch;
#endif
       /* Otherwise it stays the stopper until the next boundary. */
       if
       :: atomic { seen == epoch && is_private(page) && running[domain] == NOBODY -> running[domain] = _pid };
          end_handshake()
       :: true
#ifdef NO_STEPPING
          ; end_handshake(); take()
#endif
       fi;
       seen = 0
    od
}

inline claim(page) {
#ifndef NO_CLAIM
    fault(page, true)
#else
    skip
#endif
}

/* Rewrites the granule under another mask, with the thread's byte flipped. */
inline rewrite(page, value) {
    fault(page, true);
    m = (mask[page] == 7 -> 0 : 7);
    mask[page] = m;
    atomic { data[page] = value ^ own ^ m; mine[page] = mine[page] ^ own; value = 0; m = 0 }
}

inline load(page, value) {
    fault(page, false);
    m = mask[page];
    atomic { value = data[page] ^ m; m = 0; assert((value & own) == mine[page]) }
}

active [THREADS] proctype thread() {
    byte mine[2], left = INSTRUCTIONS, seen, m, first, second;
    take();
    do
    :: left == 0 -> break
    :: else -> left--;
       if
       :: load(0, first); first = 0
       :: /* A store of public data, as it is if a guard finds no mask. */
          fault(0, false);
          if
          :: mask[0] == 0 -> atomic { data[0] = data[0] ^ own; mine[0] = mine[0] ^ own }
          :: else -> claim(0); load(0, first); rewrite(0, first)
          fi
       :: /* A store of a secret that straddles the pages. */
          claim(0); claim(1); load(0, first); load(1, second); rewrite(0, first); rewrite(1, second)
       fi;
       if
       :: stopper == _pid -> end_handshake(); take()
       :: else -> if :: lend(); take() :: true fi
       fi
    od;
    load(0, first);
    load(1, second);
    if
    :: stopper == _pid -> end_handshake()
    :: else -> lend()
    fi
}
