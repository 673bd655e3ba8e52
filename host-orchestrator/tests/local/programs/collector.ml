(* collector KEY ROUNDS: hashes a key. OCaml's collector finds the roots of a frame by its return address. *)
let () =
  let key = really_input_string (open_in_bin Sys.argv.(1)) 32 in
  let digest = ref key in
  for _ = 1 to int_of_string Sys.argv.(2) do digest := Digest.string (!digest ^ key) done;
  print_endline (Digest.to_hex !digest)
