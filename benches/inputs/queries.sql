-- Inserts, indexes, groups, joins, searches, updates and deletes. The benchmark fills in the row count.
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, amount REAL, note TEXT);
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :rows)
INSERT INTO orders
SELECT n, n * 7919 % (:rows / 10), n * 31 % 10007 / 100.0, printf('order %x', n * 2654435761 % 4294967296)
FROM numbers;
CREATE INDEX by_customer ON orders (customer);
CREATE INDEX by_note ON orders (note);
SELECT customer, count(*), round(sum(amount), 2) FROM orders GROUP BY customer ORDER BY 3 DESC, 1 LIMIT 5;
SELECT count(*) FROM orders AS one JOIN orders AS other USING (customer) WHERE one.amount < other.amount;
SELECT count(*), max(note) FROM orders WHERE note LIKE '%a_c%';
UPDATE orders SET amount = amount * 1.1, note = upper(note) WHERE id % 3 = 0;
DELETE FROM orders WHERE id % 5 = 0;
SELECT count(*), round(avg(amount), 4), min(note) FROM orders;
