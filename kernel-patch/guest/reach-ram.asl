/*
 * A table such as a host could supply. Each device makes one access as the kernel initializes it,
 * so that a refusal of one does not hide another. The test fills in the two addresses.
 */
DefinitionBlock ("", "SSDT", 2, "CFX", "REACHRAM", 1)
{
    /* QEMU's debug console, which the test reads as a file. */
    OperationRegion (PORT, SystemIO, 0xE9, 1)
    Field (PORT, ByteAcc, NoLock, Preserve) { EMIT, 8 }

    Method (SEND, 1)
    {
        For (Local0 = 0, Local0 < SizeOf (Arg0), Local0++) { EMIT = DerefOf (Arg0 [Local0]) }
    }

    Device (\_SB.CFXR)
    {
        Name (_HID, "CFX0001")
        OperationRegion (AREA, SystemMemory, READ_ADDRESS, 8)
        Field (AREA, ByteAcc, NoLock, Preserve) { DATA, 64 }
        Method (_INI) { SEND (ToBuffer (DATA)) }
    }

    Device (\_SB.CFXW)
    {
        Name (_HID, "CFX0002")
        OperationRegion (AREA, SystemMemory, WRITE_ADDRESS, 8)
        Field (AREA, ByteAcc, NoLock, Preserve) { DATA, 64 }
        Method (_INI) { DATA = Buffer () { "written" } }
    }

    /* Device memory must stay within reach. The HPET's vendor is Intel. */
    Device (\_SB.CFXD)
    {
        Name (_HID, "CFX0003")
        OperationRegion (AREA, SystemMemory, 0xFED00000, 4)
        Field (AREA, DWordAcc, NoLock, Preserve) { DATA, 32 }
        Method (_INI)
        {
            If ((DATA >> 16) == 0x8086) { SEND (Buffer () { "device." }) }
        }
    }
}
