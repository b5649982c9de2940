// Command sumdb checks maf-audit's formats with Go's checksum database libraries, and none of our code.
//
//	sumdb log KEY CHECKPOINT EXPORT   prints the checkpoint's size if it signs the export's first records
//	sumdb proof KEY PROOF             prints the index of each record that the proof holds for
//	sumdb sign NAME EXPORT            prints a new verifier key, then its checkpoint of the export
//	sumdb tree EXPORT PROOFS          prints how many lines "OLD NEW HASH..." are consistency proofs
package main

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func main() {
	switch args := os.Args[2:]; os.Args[1] {
	case "log":
		tree := open(read(args[0]), read(args[1]))
		if _, hashes := load(args[2]); must(tlog.TreeHash(tree.N, hashes)) != tree.Hash {
			log.Fatal("wrong root")
		}
		fmt.Println(tree.N)
	case "proof":
		var file struct {
			Records []struct{ Record, Proof string }
		}
		check(json.Unmarshal([]byte(read(args[1])), &file))
		for _, each := range file.Records {
			fmt.Println(included(read(args[0]), each.Record, each.Proof))
		}
	case "tree":
		_, hashes := load(args[0])
		lines := strings.Split(strings.TrimSpace(read(args[1])), "\n")
		for _, line := range lines {
			words := strings.Fields(line)
			old, size := must(strconv.ParseInt(words[0], 10, 64)), must(strconv.ParseInt(words[1], 10, 64))
			var proof tlog.TreeProof
			for _, word := range words[2:] {
				proof = append(proof, must(tlog.ParseHash(word)))
			}
			check(tlog.CheckTree(proof, size, must(tlog.TreeHash(size, hashes)), old, must(tlog.TreeHash(old, hashes))))
		}
		fmt.Println(len(lines))
	case "sign":
		secret, public, err := note.GenerateKey(rand.Reader, args[0])
		check(err)
		size, hashes := load(args[1])
		text := fmt.Sprintf("%s\n%d\n%s\n", args[0], size, must(tlog.TreeHash(size, hashes)))
		fmt.Printf("%s\n%s", public, must(note.Sign(&note.Note{Text: text}, must(note.NewSigner(secret)))))
	}
}

// open returns the tree that a checkpoint signs.
func open(key, checkpoint string) tlog.Tree {
	verifier := must(note.NewVerifier(strings.TrimSpace(key)))
	lines := strings.Split(must(note.Open([]byte(checkpoint), note.VerifierList(verifier))).Text, "\n")
	if lines[0] != verifier.Name() {
		log.Fatal("wrong origin")
	}
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

// included checks a c2sp.org/tlog-proof, and returns its index.
func included(key, record, proof string) int64 {
	head, checkpoint, _ := strings.Cut(proof, "\n\n")
	var index int64
	must(fmt.Sscanf(head, "c2sp.org/tlog-proof@v1\nindex %d", &index))
	var path tlog.RecordProof
	for _, line := range strings.Split(head, "\n")[2:] {
		path = append(path, must(tlog.ParseHash(line)))
	}
	tree := open(key, checkpoint)
	check(tlog.CheckRecord(path, tree.N, tree.Hash, index, tlog.RecordHash([]byte(record))))
	return index
}

// load builds the tree of an export file.
func load(path string) (size int64, reader tlog.HashReaderFunc) {
	var stored []tlog.Hash
	reader = func(indexes []int64) (hashes []tlog.Hash, _ error) {
		for _, index := range indexes {
			hashes = append(hashes, stored[index])
		}
		return
	}
	for _, line := range strings.Split(strings.TrimSuffix(read(path), "\n"), "\n") {
		leaf := tlog.RecordHash([]byte(line))
		if hash, pruned := strings.CutPrefix(line, `{"pruned":"`); pruned {
			leaf = must(tlog.ParseHash(strings.TrimSuffix(hash, `"}`)))
		}
		stored = append(stored, must(tlog.StoredHashesForRecordHash(size, leaf, reader))...)
		size++
	}
	return
}

func read(path string) string { return string(must(os.ReadFile(path))) }

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
