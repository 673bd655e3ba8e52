// goroutines KEY ROUNDS: hashes a key in goroutines whose stacks move, which only signals can preempt, beside
// the collector, and recovers from faults.
package main

import (
	"crypto/ed25519"
	"crypto/sha256"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
)

type link struct {
	digest [32]byte
	next   *link
}

// Grows the stack, with secrets and pointers into it in every frame.
func descend(digest *[32]byte, depth int) *link {
	own := sha256.Sum256(digest[:])
	if depth == 0 {
		runtime.GC()
		return &link{digest: own}
	}
	below := descend(&own, depth-1)
	return &link{digest: sha256.Sum256(append(own[:], below.digest[:]...)), next: below}
}

// Calls nothing, so it can only be stopped by a signal.
//
//go:noinline
func spin(state *[4]uint64, rounds int) {
	for round := 0; round < rounds; round++ {
		state[round%4] += state[(round+1)%4]>>7 ^ state[(round+2)%4]*31
	}
}

func fault(missing *link) (caught string) {
	defer func() {
		_, _, line, _ := runtime.Caller(3)
		caught = fmt.Sprint(recover(), " at line ", line)
	}()
	return string(missing.digest[:])
}

func main() {
	key, _ := os.ReadFile(os.Args[1])
	rounds, _ := strconv.Atoi(os.Args[2])
	var results [4]string
	var group sync.WaitGroup
	for number := range results {
		group.Add(1)
		go func(number int) {
			defer group.Done()
			digest := sha256.Sum256(append([]byte{byte(number)}, key...))
			digest = descend(&digest, 100*number).digest
			state := [4]uint64{uint64(digest[0]), uint64(digest[1]), 2, 3}
			spin(&state, rounds)
			results[number] = fmt.Sprintf("%x %x", digest, state)
		}(number)
	}
	group.Wait()
	fmt.Printf("%q\n%s\n%x\n", results, fault(nil), ed25519.Sign(ed25519.NewKeyFromSeed(key[:32]), key))
}
