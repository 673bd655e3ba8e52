//! The little of DynamoRIO's instruction lists that the client needs, behind safe functions.

use core::ffi::{c_int, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU64;

use dynamorio_sys::{self as dr, opnd_t};

pub const GS_PREFIX: u8 = 0x65;

const QUADWORD: dr::opnd_size_t = dr::OPSZ_8 as _;
const DOUBLEWORD: dr::opnd_size_t = dr::OPSZ_4 as _;

/// A general register by its number in the instruction encoding.
pub fn general(number: usize) -> opnd_t {
    // SAFETY: this only builds a value.
    unsafe { dr::opnd_create_reg(general_id(number)) }
}

pub fn general_id(number: usize) -> dr::reg_id_t {
    dr::DR_REG_RAX as dr::reg_id_t + number as dr::reg_id_t
}

/// A word of DynamoRIO's thread-local segment, by its offset.
#[derive(Clone, Copy)]
pub struct ThreadLocal(pub u32);

impl ThreadLocal {
    fn operand(self) -> opnd_t {
        let (segment, offset) = (dr::DR_SEG_GS as _, self.0 as c_int);
        // SAFETY: this only builds a value.
        unsafe { dr::opnd_create_far_base_disp_ex(segment, 0, 0, 0, offset, QUADWORD, 0, 1, 0) }
    }

    /// The bytes of a 64-bit instruction on this word and a general register.
    fn encode(self, opcode: u8, register: usize) -> [u8; 9] {
        let (register, [a, b, c, d]) = (register as u8, self.0.to_le_bytes());
        let (rex, mod_rm) = (0x48 | register >> 3 << 2, (register & 7) << 3 | 4);
        [GS_PREFIX, rex, opcode, mod_rm, 0x25, a, b, c, d]
    }
}

/// Where in its own segment DynamoRIO keeps the program's FS or GS base. Its interface reveals that
/// only through the instruction that loads the base.
pub fn segment_base_offset(segment: u32) -> u32 {
    Block::scratch(|block, end| {
        // SAFETY: DynamoRIO inserts one load, whose source is the slot.
        unsafe {
            let register = general_id(0);
            dr::dr_insert_get_seg_base(
                block.context,
                block.list,
                end.raw(),
                segment as _,
                register,
            );
            dr::opnd_get_disp(dr::instr_get_src(dr::instrlist_first(block.list), 0)) as u32
        }
    })
}

/// An instruction in a [`Block`].
#[derive(Clone, Copy)]
pub struct Instruction<'a> {
    raw: NonNull<dr::instr_t>,
    pub address: u64,
    /// Empty for an instruction that is not the program's.
    pub bytes: &'a [u8],
}

impl Instruction<'_> {
    pub fn raw(self) -> *mut dr::instr_t {
        self.raw.as_ptr()
    }

    pub fn opcode(self) -> u32 {
        // SAFETY: the instruction lives as long as its block.
        unsafe { dr::instr_get_opcode(self.raw()) as u32 }
    }

    /// Whether this is a branch, other than a call or a return, that does not read memory.
    pub fn is_plain_jump(self) -> bool {
        // SAFETY: the instruction lives as long as its block.
        unsafe {
            dr::instr_is_cbr(self.raw()) != 0
                || dr::instr_is_ubr(self.raw()) != 0
                || self.opcode() == dr::OP_jmp_ind && dr::instr_reads_memory(self.raw()) == 0
        }
    }
}

/// A list of instructions. What is inserted is DynamoRIO's "meta" code, which it leaves as it is.
pub struct Block {
    pub context: *mut c_void,
    pub list: *mut dr::instrlist_t,
}

impl Block {
    /// # Safety
    /// `list` must belong to `context` and outlive the block.
    pub unsafe fn new(context: *mut c_void, list: *mut dr::instrlist_t) -> Self {
        Self { context, list }
    }

    /// Lends out a new list, with a label to insert before.
    pub fn scratch<T>(fill: impl FnOnce(&Self, Instruction) -> T) -> T {
        // SAFETY: the list is created, used and destroyed here, and creation does not fail.
        unsafe {
            let context = dr::dr_get_current_drcontext();
            let block = Self::new(context, dr::instrlist_create(context));
            let raw =
                NonNull::new_unchecked(dr::instr_create_0dst_0src(context, dr::OP_LABEL as _));
            dr::instrlist_meta_append(block.list, raw.as_ptr());
            let result = fill(&block, Instruction { raw, address: 0, bytes: &[] });
            dr::instrlist_clear_and_destroy(context, block.list);
            result
        }
    }

    /// The program's instructions.
    pub fn instructions(&self) -> impl Iterator<Item = Instruction<'_>> {
        // SAFETY: the list is valid, and DynamoRIO has just decoded each instruction from its address.
        unsafe {
            let next = |raw: &NonNull<_>| NonNull::new(dr::instr_get_next_app(raw.as_ptr()));
            core::iter::successors(NonNull::new(dr::instrlist_first_app(self.list)), next).map(
                |raw| {
                    let start = dr::instr_get_app_pc(raw.as_ptr());
                    let len = dr::instr_length(self.context, raw.as_ptr());
                    let bytes = core::slice::from_raw_parts(start, len as usize);
                    Instruction { raw, address: start as u64, bytes }
                },
            )
        }
    }

    /// Inserts `opcode to, from` before `place`, or else at the end.
    pub fn insert(&self, place: Option<Instruction>, opcode: u32, to: opnd_t, from: opnd_t) {
        self.insert_encoded(place, opcode, [to, from], &[]);
    }

    /// `bytes` are empty, or the instruction's encoding. DynamoRIO would search for that several times,
    /// which is most of what it spends on a new block.
    fn insert_encoded(
        &self,
        place: Option<Instruction>,
        opcode: u32,
        [to, from]: [opnd_t; 2],
        bytes: &[u8],
    ) {
        // SAFETY: the list and `place` are valid, and the list takes over the new instruction, which gets
        // its own copy of the bytes.
        unsafe {
            let new = dr::instr_create_1dst_1src(self.context, opcode as c_int, to, from);
            if !bytes.is_empty() {
                dr::instr_allocate_raw_bits(self.context, new, bytes.len() as u32);
                dr::instr_set_raw_bytes(new, bytes.as_ptr().cast_mut(), bytes.len() as u32);
                dr::instr_set_operands_valid(new, 1);
            }
            dr::instrlist_meta_preinsert(
                self.list,
                place.map_or(ptr::null_mut(), |it| it.raw()),
                new,
            );
        }
    }

    /// What follows `instruction` at present.
    pub fn after(&self, instruction: Instruction) -> Option<Instruction<'_>> {
        // SAFETY: the instruction is in the list.
        let raw = NonNull::new(unsafe { dr::instr_get_next(instruction.raw()) })?;
        Some(Instruction { raw, address: 0, bytes: &[] })
    }

    pub fn store(&self, before: Instruction, to: ThreadLocal, register: usize) {
        let operands = [to.operand(), general(register)];
        self.insert_encoded(Some(before), dr::OP_mov_st, operands, &to.encode(0x89, register));
    }

    /// Inserts before `place`, or else at the end.
    pub fn load(&self, place: Option<Instruction>, register: usize, from: ThreadLocal) {
        let operands = [general(register), from.operand()];
        self.insert_encoded(place, dr::OP_mov_ld, operands, &from.encode(0x8b, register));
    }

    /// The code is equally long for every value, which must be below 2³¹.
    pub fn store_constant(&self, before: Instruction, to: ThreadLocal, value: u32) {
        // SAFETY: this only builds a value.
        let constant = unsafe { dr::opnd_create_immed_int(value.into(), DOUBLEWORD) };
        let mut bytes = [0; 13];
        bytes[..9].copy_from_slice(&to.encode(0xc7, 0));
        bytes[9..].copy_from_slice(&value.to_le_bytes());
        self.insert_encoded(Some(before), dr::OP_mov_st, [to.operand(), constant], &bytes);
    }

    /// A bare `call` through a word that lies within reach of the code cache.
    pub fn call(&self, before: Instruction, entry: &'static AtomicU64) {
        // SAFETY: as in `insert`. The operands are those of every near call.
        unsafe {
            let (target, stack) =
                (dr::opnd_create_rel_addr(entry.as_ptr().cast(), QUADWORD), dr::DR_REG_RSP as _);
            let pushed = dr::opnd_create_base_disp(stack, 0, 0, -8, QUADWORD);
            let stack = dr::opnd_create_reg(stack);
            let new = dr::instr_create_2dst_2src(
                self.context,
                dr::OP_call_ind as _,
                stack,
                pushed,
                target,
                stack,
            );
            dr::instrlist_meta_preinsert(self.list, before.raw(), new);
        }
    }

    /// `opcode` takes no operands. `instruction` must not be used afterwards.
    pub fn replace(&self, instruction: Instruction, opcode: u32) {
        // SAFETY: the instruction is in the list, and the new one takes over its address.
        unsafe {
            let new = dr::instr_create_0dst_0src(self.context, opcode as _);
            dr::instr_set_translation(new, instruction.address as _);
            dr::instr_destroy(
                self.context,
                dr::instrlist_replace(self.list, instruction.raw(), new),
            );
        }
    }
}
