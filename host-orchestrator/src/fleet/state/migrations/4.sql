-- The most instructions in slow code that one log has counted at the address. Null for a deviation.
ALTER TABLE drift ADD instructions INTEGER;
